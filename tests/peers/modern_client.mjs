// The official TypeScript 2.x client, pinned to 2026-07-28: `modern_client.mjs URL USERS`.
// It reads users and prints reports as modern_clients.py describes them.
import { createRequire } from "node:module";

const { Client, StreamableHTTPClientTransport } = createRequire(process.execPath)("@modelcontextprotocol/client");

const url = new URL(process.argv[2]);
const users = JSON.parse(process.argv[3]);
const awaited = new Set(users);
const everyone = Promise.withResolvers();

function arrive(user) {
  awaited.delete(user);
  if (!awaited.size) everyone.resolve();
}

async function play(user) {
  const report = { results: [], questions: [], progress: {}, logs: [], updated: [] };
  const capabilities = { elicitation: { form: {}, url: {} }, sampling: {}, ...(user.roots && { roots: {} }) };
  const client = new Client(
    { name: user.name, version: "1.0.0" },
    { capabilities, versionNegotiation: { mode: { pin: "2026-07-28" } } },
  );

  const answer = (method, reply) =>
    client.setRequestHandler(method, async ({ params = {} }) => {
      report.questions.push({ method, params });
      arrive(user);
      await everyone.promise;
      return reply(params);
    });
  answer("elicitation/create", ({ mode }) => ({
    action: "accept",
    ...(mode !== "url" && { content: { name: user.name } }),
  }));
  answer("sampling/createMessage", ({ messages }) => ({
    role: "assistant",
    model: "none",
    content: { type: "text", text: `${user.name} on ${messages[0].content.text}` },
  }));
  if (user.roots) answer("roots/list", () => ({ roots: user.roots.map((uri) => ({ uri })) }));

  const update = Promise.withResolvers();
  client.setNotificationHandler("notifications/resources/updated", ({ params }) => update.resolve(params.uri));
  client.setNotificationHandler("notifications/message", ({ params }) => report.logs.push(params.data));

  const methods = {
    "tools/list": (params) => client.listTools(params),
    "tools/call": (params) =>
      client.callTool(params, { onprogress: ({ progress }) => (report.progress[params.name] ??= []).push(progress) }),
    "prompts/get": (params) => client.getPrompt(params),
    "resources/read": (params) => client.readResource(params),
  };
  const meta = user.log_level && { _meta: { "io.modelcontextprotocol/logLevel": user.log_level } };

  await client.connect(new StreamableHTTPClientTransport(url));
  const subscription = user.watch && (await client.listen({ resourceSubscriptions: [user.watch] }));
  for (const [method, params] of user.calls) report.results.push(await methods[method]({ ...params, ...meta }));
  if (subscription) {
    report.updated.push(await update.promise);
    await subscription.close();
  }
  arrive(user);
  await client.close();
  return report;
}

console.log(JSON.stringify(await Promise.all(users.map(play))));
