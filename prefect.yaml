# `toolsched up` deploys these and runs a worker. docs/production.md has the steps by hand.
name: toolsched

# No path is stored: a run takes its code and settings from where its worker was started.
pull:
  - toolsched.deploy.worker_folder: {}

deployments:
  - name: on-demand
    entrypoint: flows/run_batch.py:run_batch
    work_pool:
      name: toolsched

  - name: source-index
    description: Indexes this project's source with the example tools, every hour.
    entrypoint: flows/run_batch.py:run_batch
    parameters:
      batch_url: flows/source_index.yaml
    schedules:
      - cron: "0 * * * *"
    work_pool:
      name: toolsched
      job_variables:
        env:
          TOOLSCHED_TOOLS: examples/file_tools.py

  - name: own-flow
    entrypoint: flows/source_report.py:source_report
    work_pool:
      name: toolsched

  - name: nightly
    entrypoint: flows/prune.py:prune
    parameters:
      older_than: 7d
    schedules:
      - cron: "30 3 * * *"
    work_pool:
      name: toolsched
