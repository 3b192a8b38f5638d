# An inventory of this project's source. The index is large enough to spill.
calls:
  - id: modules
    name: list_files
    arguments: {folder: toolsched}
  - id: todos
    name: grep
    arguments: {folder: toolsched, pattern: '\b(TODO|FIXME)\b'}
  - id: index
    name: grep
    arguments: {folder: toolsched, pattern: '^\s*(class|def|async def|from|import) |"""'}
  - id: first-module
    name: read
    arguments:
      path: {$from: modules, path: "[0]"}
