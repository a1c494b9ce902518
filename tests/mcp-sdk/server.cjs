// A server on the TypeScript SDK, with the arguments and the tools of server.py.
const { randomUUID } = require("node:crypto");
const { readFileSync } = require("node:fs");
const { McpServer, acceptedContent, createMcpHandler, inputRequired } = require("@modelcontextprotocol/server");
const { SSEServerTransport } = require("@modelcontextprotocol/server-legacy/sse");
const { StdioServerTransport, serveStdio } = require("@modelcontextprotocol/server/stdio");
const { NodeStreamableHTTPServerTransport, toNodeHandler } = require("@modelcontextprotocol/node");
const { z } = require("zod");

const [generation, transportName, tls] = process.argv.slice(2);
const isStateless = generation === "stateless";
const sessions = new Map();
const buildResult = (text) => ({ content: [{ type: "text", text: String(text) }] });

function createServer() {
  const server = new McpServer({ name: "sums", version: "1" });
  const addends = z.object({ a: z.int().meta({ "x-mcp-header": "A" }), b: z.int() });
  const order = z.object({ count: z.int() });
  server.registerTool("math.add", { inputSchema: addends }, ({ a, b }) => buildResult(a + b));
  server.registerTool("echo_text", { inputSchema: z.object({ text: z.string() }) }, ({ text }) => buildResult(text));
  server.registerTool("raise_error", {}, () => Promise.reject(new Error("out of stock")));
  server.registerTool("get_image", {}, () => ({ content: [{ type: "image", mimeType: "image/png", data: "QUJD" }] }));
  server.registerTool("place_order", {}, (context) => {
    const content = acceptedContent(context.mcpReq.inputResponses, "order", order);
    const request = inputRequired.elicit({ message: "How many?", requestedSchema: order });
    return content ? buildResult(content.count) : inputRequired({ inputRequests: { order: request } });
  });
  server.registerTool("get_generation", {}, async (context) => {
    if (context.mcpReq.envelope?.["io.modelcontextprotocol/protocolVersion"]) return buildResult("stateless");
    if (transportName !== "json") await server.server.ping();
    return buildResult("handshake");
  });
  return server;
}

async function handleSse(request, response) {
  if (request.method === "POST") {
    return sessions.get(request.url.split("=")[1]).handlePostMessage(request, response);
  }
  const transport = new SSEServerTransport("/messages", response);
  sessions.set(transport.sessionId, transport);
  await createServer().connect(transport);
}

async function handleStreamable(request, response) {
  let transport = sessions.get(request.headers["mcp-session-id"]);
  if (!transport) {
    const withSessions = { sessionIdGenerator: randomUUID, onsessioninitialized: (id) => sessions.set(id, transport) };
    transport = new NodeStreamableHTTPServerTransport(transportName === "json" ? { enableJsonResponse: true } : withSessions);
    await createServer().connect(transport);
  }
  await transport.handleRequest(request, response);
}

if (transportName === "stdio") {
  if (isStateless) serveStdio(createServer);
  else createServer().connect(new StdioServerTransport());
} else {
  const [cert, key] = ["cert.pem", "key.pem"].map((file) => readFileSync(file));
  const options = { cert, key, ca: cert, requestCert: true };
  const handshakeHandler = transportName === "sse" ? handleSse : handleStreamable;
  const handler = isStateless ? toNodeHandler(createMcpHandler(createServer)) : handshakeHandler;
  const listener = require(tls ? "node:https" : "node:http").createServer(options, handler);
  listener.listen(0, "127.0.0.1", () => console.log(String(listener.address().port)));
}
