// Defines the global `serve` for a JavaScript plugin. Node imports this before the plugin's entry.

const LEVELS = ['debug', 'info', 'warn', 'error'];
const IDENTIFIER = /^[A-Za-z_][A-Za-z0-9_]*$/;
const CONTEXT_PARAMS = ['phase', 'stream', 'runId', 'seam', 'attempt', 'maxAttempts', 'answered'];

// A script that the plugin forks is not a plugin, and keeps its own stdout.
process.execArgv.splice(0, 2);

// Bound now, in case the plugin replaces it later.
const writeStdout = process.stdout.write.bind(process.stdout);
const sendMessage = (message) => writeStdout(`${JSON.stringify(message)}\n`);

// An integer beyond 2 ** 53 becomes a BigInt, and a BigInt is serialized as its digits.
const reviveInteger = (_key, value, { source }) =>
  typeof value === 'number' && !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? BigInt(source) : value;
const parseMessage = (line) => JSON.parse(line, /[:,[-]\d{16}/.test(line) ? reviveInteger : undefined);
BigInt.prototype.toJSON ??= function () {
  return JSON.rawJSON(this.toString());
};

// Event data is plain JSON, in which only an integer beyond 2 ** 53 may be a BigInt.
function rejectSmallBigInt(key, value) {
  if (typeof this[key] === 'bigint' && Number.isSafeInteger(Number(this[key]))) {
    throw new TypeError(`emitEvent needs data that is JSON, not the BigInt ${this[key]}`);
  }
  return value;
}

function formatValue(value) {
  if (typeof value === 'string') return value;
  if (value instanceof Error) return value.stack ?? String(value);
  try {
    return JSON.stringify(value) ?? String(value);
  } catch {
    return String(value);
  }
}

function logToStderr(...values) {
  process.stderr.write(`${values.map(formatValue).join(' ')}\n`);
}

// Stdout is reserved for protocol messages.
globalThis.console = Object.assign(new console.Console(process.stderr), {
  Console: console.Console,
  log: logToStderr,
  info: logToStderr,
  debug: logToStderr,
});

// An asynchronous write would be lost at process.exit, and with it the cause of a crash.
for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);

let initParams = { capabilities: [], seams: {} };
let requestCount = 0;
/** The plugin's requests that await a response, by id. */
const pendingRequests = new Map();
/** heddle's calls whose handlers have yet to settle, by id. */
const activeCalls = new Map();

function sendRequest(method, params) {
  const id = `s${++requestCount}`;
  sendMessage({ id, method, params });
  return new Promise((resolve, reject) => pendingRequests.set(id, { resolve, reject }));
}

function handleResponse({ id, result, error }) {
  const request = pendingRequests.get(id);
  pendingRequests.delete(id);
  if (error == null) request?.resolve(result);
  else request?.reject(new Error(error.message));
}

/** Sends a request whose response the handler does not await. */
function sendWithoutWaiting(method, params) {
  if (!initParams.capabilities.includes(method)) {
    throw new Error(`${method} needs "${method}" in the manifest's capabilities`);
  }
  sendRequest(method, params).catch((error) => logToStderr(`${method} was rejected: ${error.message}`));
}

function createContext(id, params, call) {
  const component = params.node ?? params.component ?? params.config ?? {};
  const ctx = {
    component,
    node: component,
    admits: initParams.seams[params.seam] ?? [],
    signal: call.controller.signal,
    runTool: async (name, input = {}) => sendRequest('runTool', { call: id, name, input }),
    callModel: async (request) => sendRequest('callModel', { ...request, call: id }),
    emitEvent(name, data) {
      if (typeof name !== 'string' || !IDENTIFIER.test(name)) {
        throw new Error(`emitEvent needs a name that is an identifier, not ${formatValue(name)}`);
      }
      if (data !== undefined && JSON.stringify(data, rejectSmallBigInt) === undefined) {
        throw new Error(`emitEvent needs data that is JSON, not a ${typeof data}`);
      }
      sendWithoutWaiting('emitEvent', { call: id, name, data });
    },
    log(level, message) {
      if (!LEVELS.includes(level)) {
        throw new Error(`log needs a level among ${LEVELS.join(', ')}, not ${formatValue(level)}`);
      }
      sendWithoutWaiting('log', { call: id, level, message: String(message) });
    },
    partial(chunk) {
      if (!params.stream) throw new Error('partial needs a call that streams: see ctx.stream');
      sendMessage({ id, partial: chunk ?? null });
    },
    getWorkspace() {
      if (typeof params.workspace === 'string') return params.workspace;
      const confined = params.workspaceUnavailable === 'confined';
      throw new Error(
        confined
          ? 'the workspace is unavailable, as the plugin is confined by --safe'
          : 'only a node has a workspace, during execute',
      );
    },
  };
  for (const key of CONTEXT_PARAMS) if (key in params) ctx[key] = params[key];
  return ctx;
}

/** Calls `target[key]`, unless it is missing or inherited from `Object.prototype`. */
function invokeHandler(target, key, description, ...args) {
  const handler = target?.[key];
  if (typeof handler !== 'function' || handler === Object.prototype[key]) {
    throw new Error(`serve() was given no handler for ${description}`);
  }
  return handler.apply(target, args);
}

function dispatchCall(handlers, options, method, params, ctx) {
  const { componentType, seam, subject, input, tool } = params;
  const componentHandlers = handlers?.[componentType];
  const callComponent = (key, ...args) => invokeHandler(componentHandlers, key, `${componentType}.${key}`, ...args, ctx);
  const callHook = (argument) => invokeHandler(componentHandlers?.[seam], method, `${componentType}.${seam}.${method}`, argument, ctx);
  switch (method) {
    case 'execute':
      return callComponent('execute', input);
    case 'apply':
      return callComponent('apply', params.messages);
    case 'chat':
      return callComponent('chat', params.request);
    case 'encode':
      return callComponent('encode', params.event);
    case 'finishEncode':
      return callComponent('finish');
    case 'before':
      return callHook({ subject, input });
    case 'after':
      return callHook({ subject, outcome: params.outcome });
    case 'callTool':
      return invokeHandler(options.tools, tool, `the tool ${tool}`, input, { signal: ctx.signal, tool });
    case 'listTools':
      return invokeHandler(options, 'listTools', 'listTools');
    default:
      throw new Error(`unknown method ${method}`);
  }
}

async function handleCall(handlers, options, { id, method, params = {} }) {
  const call = { controller: new AbortController(), cancelledBy: undefined };
  activeCalls.set(id, call);
  try {
    const result = await dispatchCall(handlers, options, method, params, createContext(id, params, call));
    if (call.cancelledBy === undefined) sendMessage({ id, result: result ?? null });
  } catch (error) {
    const detail = error instanceof Error ? { name: error.name, message: error.message } : { message: String(error) };
    if (call.cancelledBy === undefined) sendMessage({ id, error: detail });
  }
  activeCalls.delete(id);
  if (call.cancelledBy !== undefined) sendMessage({ id: call.cancelledBy, result: {} });
}

function handleCancel({ id, params }) {
  const call = activeCalls.get(params.call);
  if (!call) return sendMessage({ id, result: {} });
  call.cancelledBy = id;
  call.controller.abort();
}

let isShuttingDown = false;

async function shutDown(options, id) {
  if (isShuttingDown) return;
  isShuttingDown = true;
  for (const call of activeCalls.values()) call.controller.abort();
  try {
    await options.shutdown?.();
  } catch (error) {
    logToStderr(error);
  }
  if (id !== undefined) sendMessage({ id, result: {} });
  process.exit(0);
}

function handleMessage(handlers, options, message) {
  if (typeof message.method !== 'string') return handleResponse(message);
  switch (message.method) {
    case 'init':
      initParams = { ...initParams, ...message.params };
      return sendMessage({ id: message.id, result: { protocol: 1 } });
    case 'cancel':
      return handleCancel(message);
    case 'shutdown':
      return shutDown(options, message.id);
    default:
      return handleCall(handlers, options, message);
  }
}

let isServing = false;

globalThis.serve = (handlers, options) => {
  if (isServing) throw new Error('serve() may be called only once');
  isServing = true;
  options ??= {};
  // Not readline: it also ends a line at U+2028, which JSON leaves unescaped.
  let partialLine = '';
  process.stdin.setEncoding('utf8');
  process.stdin.on('data', (text) => {
    const lines = text.split('\n');
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    for (const line of lines) handleMessage(handlers, options, parseMessage(line));
  });
  process.stdin.on('end', () => shutDown(options));
};

process.on('beforeExit', () => {
  if (!isServing) logToStderr('the plugin ended without calling serve()');
});

// Stack traces would otherwise quote this module's URL, which is its whole text.
//# sourceURL=heddle:serve
