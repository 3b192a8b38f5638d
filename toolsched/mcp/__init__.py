"""Tools from MCP servers. The `mcp` package is imported only once a server is configured."""
