# A program such as a model writes in code mode. It reads every example, and answers in a line.
#
#   toolsched run examples/program.yaml --tools examples/file_tools.py --code-mode
calls:
  - id: longest
    name: run_code
    arguments:
      description: Find the longest example.
      code: |
        names = await list_files("examples")
        texts = await asyncio.gather(*[read(name) for name in names])
        lines, name = max((text.count("\n"), name) for text, name in zip(texts, names))
        f"{name} is the longest of {len(names)} files, with {lines} lines"
