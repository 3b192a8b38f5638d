from toolsched.cli import main

main()
