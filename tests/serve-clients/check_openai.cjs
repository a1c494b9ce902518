// Checks the OpenAI front end with the official JavaScript SDK. Usage: check_openai.cjs ANSWER
const assert = require("node:assert/strict");
const { OpenAI } = require("openai");
const { VERSION } = require("openai/version");

async function main(expectedAnswer) {
  const { completions } = new OpenAI().chat;
  const buildRequest = (model, content) => ({ model, messages: [{ role: "user", content }] });
  for (const model of ["clerk", "writer"]) {
    const buffered = await completions.create(buildRequest(model, "hello"));
    assert.equal(buffered.choices[0].message.content, expectedAnswer);
    assert.equal(await completions.stream(buildRequest(model, "hello")).finalContent(), expectedAnswer);
  }
  await assert.rejects(completions.create(buildRequest("clerk", "fail")), { status: 500 });
  await assert.rejects(completions.stream(buildRequest("clerk", "fail")).finalContent(), /status 500/);
  console.log(`openai ${VERSION} (JavaScript): ok`);
}

main(process.argv[2]);
