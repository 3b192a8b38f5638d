"""`toolsched serve`: the scheduler as an MCP server, in front of other MCP servers.

A client's request becomes an `McpCaller`. A tool call goes through its `ClientRun`'s run, and
anything else straight through `Relay`, to an `Upstream`. What the upstream says or asks meanwhile
finds its way back to that caller. Either side may be of either era of the protocol: "legacy" has a
handshake and lets a server send requests; "modern" has neither, and asks by answering
`input_required`.
"""
