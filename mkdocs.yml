site_name: quantgate
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - How to:
      - how-to/choose-a-checkpoint.md
      - how-to/verify-a-server.md
      - how-to/use-your-prompts.md
      - how-to/gate-accuracy.md
      - how-to/gate-speed.md
      - how-to/find-load-and-cost.md
      - how-to/first-gpu-night.md
      - how-to/run-in-any-ci.md
      - how-to/find-the-cause.md
      - how-to/review-an-acceptance.md
      - how-to/tune-a-build.md
      - how-to/extend.md
      - how-to/troubleshoot.md
  - evidence.md
  - Reference:
      - reference/commands.md
      - reference/matrix.md
      - reference/engines.md
      - reference/checkpoints.md
      - reference/workloads.md
      - reference/tasks.md
      - reference/inputs.md
      - reference/gates.md
      - reference/metrics.md
      - reference/formats.md
      - reference/plugin.md
      - reference/python.md
  - development.md
