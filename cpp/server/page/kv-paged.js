// Shows the figures of GET /props, and sends the prompt of the box. Text enters the page only as text nodes.

const POLL_MS = 500;
const SPEED_WINDOW_MS = 3000;
const SQUARES = 480;
const ANSWER_TOKENS = 48;
const MISSES = {
  diverged: "diverged: no earlier prompt went on like this one",
  evicted: "evicted: the KV had been dropped to make room",
  "no snapshot": "no snapshot: the model's state was not kept there",
  private: "private: the request shares nothing",
};

const $ = (id) => document.getElementById(id);

// Under --kv-require-salt a request without a salt could never hit, so the box has a salt of its own.
const salt = crypto.getRandomValues(new Uint32Array(4)).join("-");
let key = "";
let isKeyRefused = false;
let isRouter; // This stays undefined until the server has answered.
let requiresSalt = false;
let samples = [];
let results = [];

const count = (value) => Math.round(value).toLocaleString("en");
const percent = (part, whole) => (whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–");
const duration = (seconds) => (seconds < 1 ? `${count(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);
const size = (bytes) => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const sum = (values) => values.reduce((total, value) => total + value, 0);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
const bar = (value, max) => element("progress", { value, max });

function write(texts) {
  for (const [id, text] of Object.entries(texts)) $(id).textContent = text;
}

function notify(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

// The options are replaced only when they change, since replacing them closes an open list.
function offer(select, values, label = (value) => value) {
  if (JSON.stringify([...select.options].map((option) => option.value)) !== JSON.stringify(values)) {
    const chosen = select.value;
    select.replaceChildren(...values.map((value) => new Option(label(value), value, false, value === chosen)));
  }
  select.hidden = values.length === 0;
}

async function call(route, body) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { headers, method: body ? "POST" : "GET", body: body && JSON.stringify(body) });
  const answer = await response.json();
  isKeyRefused = response.status === 401;
  $("login").hidden = !isKeyRefused;
  if (isKeyRefused && !key) throw new Error("This server needs its API key.");
  if (!response.ok) throw new Error(answer.error?.message ?? response.statusText);
  const replicas = response.headers.get("X-Replica")?.split(" of ")[1];
  if (replicas) {
    const numbers = Array.from({ length: replicas }, (_, i) => `${i + 1}`);
    offer($("replicas"), numbers, (number) => `Replica ${number} of ${replicas}`);
  }
  return answer;
}

// Estimates a quantile from a histogram's buckets, as Prometheus does.
function quantile(counts, bounds, share) {
  let rank = share * sum(counts);
  for (const [i, bound] of bounds.entries()) {
    const lower = bounds[i - 1] ?? 0;
    if (rank > 0 && rank <= counts[i]) return duration(lower + ((bound - lower) * rank) / counts[i]);
    rank -= counts[i];
  }
  return rank > 0 ? `over ${bounds.at(-1)} s` : "–";
}

function showRates(figures) {
  const now = {
    time: performance.now(),
    generated: sum(figures.first_token_counts) + sum(figures.between_tokens_counts),
    prefilled: figures.prefilled_tokens,
  };
  samples = [...samples.filter((old) => now.time - old.time < SPEED_WINDOW_MS && old.generated <= now.generated), now];
  const rate = (name) => count((1000 * (now[name] - samples[0][name])) / (now.time - samples[0].time || 1));
  const prompts = figures.reused_tokens + figures.prefilled_tokens;
  write({
    "hit-rate": percent(figures.reused_tokens, prompts),
    "hit-tokens": `${count(figures.reused_tokens)} of ${count(prompts)} tokens`,
    speed: rate("generated"),
    "prefill-speed": `and ${rate("prefilled")} in prefill`,
    running: figures.running,
    waiting: `${figures.waiting} waiting, ${count(figures.preemptions)} preemptions`,
  });
  const histograms = { "first-token": figures.first_token_counts, "between-tokens": figures.between_tokens_counts };
  for (const [id, counts] of Object.entries(histograms)) {
    const [median, tail] = [0.5, 0.99].map((share) => quantile(counts, figures.bucket_seconds, share));
    write({ [id]: median, [`${id}-tail`]: `median; 99%: ${tail}` });
  }
}

// The squares count the blocks of each kind, and do not say where they lie. A few prompts in a large pool would be too
// small to see, so the scale follows the blocks that hold something.
function showPool(figures) {
  const held = figures.blocks_used + figures.blocks_cached;
  const kinds = {
    shared: figures.blocks_shared,
    used: figures.blocks_used - figures.blocks_shared,
    cached: figures.blocks_cached,
    free: Math.max(0, figures.blocks - held),
  };
  const scale = Math.ceil(Math.min(figures.blocks, Math.max(1, held * 1.25)) / SQUARES);
  const squares = Object.entries(kinds).flatMap(([kind, blocks]) => Array(Math.ceil(blocks / scale)).fill(kind));
  $("pool").replaceChildren(...squares.slice(0, SQUARES).map((className) => element("i", { className })));
  for (const [kind, blocks] of Object.entries(kinds)) write({ [kind]: count(blocks) });
  const shown = Math.min(figures.blocks, scale * SQUARES);
  write({
    scale: `A square is ${scale === 1 ? "a block" : `${scale} blocks`} of ${figures.block_size} tokens. ` +
      `${count(shown)} of ${count(figures.blocks)} blocks are shown.`,
  });

  const tiers = [
    ["Pool", held * figures.block_bytes, figures.blocks * figures.block_bytes],
    ["Swapped to host memory", figures.swap_bytes, figures.swap_budget_bytes],
    ["Snapshots", figures.snapshot_bytes, figures.snapshot_budget_bytes],
    ["Store on disk", figures.store_bytes, figures.store_budget_bytes],
  ].filter(([, , budget]) => budget > 0);
  $("memory").replaceChildren(
    ...tiers.map(([name, bytes, budget]) => row(name, bar(bytes, budget), `${size(bytes)} of ${size(budget)}`)),
  );
}

function requestRow(request) {
  if (request.prompt_tokens === undefined) {
    const hidden = element("td", { colSpan: 7, className: "note" }, "salted or private");
    return element("tr", {}, element("td", {}, request.task), hidden);
  }
  return row(
    request.task,
    `${count(request.age_seconds)} s ago`,
    count(request.prompt_tokens),
    `${count(request.reused_tokens)} (${percent(request.reused_tokens, request.prompt_tokens)})`,
    bar(request.reused_tokens, request.prompt_tokens),
    request.first_token_seconds === undefined ? "–" : duration(request.first_token_seconds),
    count(request.new_tokens),
    MISSES[request.miss] ?? request.miss ?? "",
  );
}

// Returns the chosen model's /props. Looking at a model of a router must not load it.
async function readProps() {
  const query = new URLSearchParams({ replica: $("replicas").value || 1 });
  isRouter ??= (await call(`props?${query}`)).role === "router";
  if (isRouter) {
    const models = (await call("models")).data;
    offer($("models"), models.map((model) => model.id));
    const status = models.find((model) => model.id === $("models").value)?.status.value;
    if (status === undefined) throw new Error("This server has no models.");
    if (status !== "loaded" && status !== "sleeping") throw new Error(`This model is ${status}. A prompt loads it.`);
    query.set("model", $("models").value);
    query.set("autoload", false);
  }
  return call(`props?${query}`);
}

async function refresh() {
  try {
    const props = await readProps();
    write({ version: props.ggml_paged ?? "", model: isRouter ? "" : props.model_alias });
    requiresSalt = props.kv_require_salt;
    if (!props.kv_paged) throw new Error("To see the cache's figures here, start the server with --metrics.");
    showRates(props.kv_paged);
    showPool(props.kv_paged);
    $("requests").replaceChildren(...props.kv_paged.requests.map(requestRow));
    document.body.classList.remove("no-figures");
    notify(props.is_sleeping ? "The server is asleep. These figures are from before it slept." : "");
  } catch (error) {
    document.body.classList.add("no-figures");
    notify(error instanceof TypeError ? `The server cannot be reached: ${error.message}` : error.message);
  }
}

// A refused key is not tried again, because the server logs each attempt.
async function poll() {
  if (!document.hidden && !isKeyRefused) await refresh();
  setTimeout(poll, POLL_MS);
}

async function send() {
  const { choices, timings } = await call("v1/chat/completions", {
    messages: [{ role: "user", content: $("prompt").value }],
    max_tokens: ANSWER_TOKENS,
    temperature: 0,
    ...(isRouter && { model: $("models").value }),
    ...(requiresSalt && { cache_salt: salt }),
  });
  write({ answer: choices[0].message.content || choices[0].message.reasoning_content || "" });
  const tokens = timings.cache_n + timings.prompt_n;
  return `${count(timings.cache_n)} of ${count(tokens)} prompt tokens came from the cache. ` +
    `The prompt took ${duration(timings.prompt_ms / 1000)}.`;
}

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  $("send").disabled = true;
  results = [...results.slice(-1), await send().catch((error) => error.message)];
  write({ result: results.join("\n") });
  $("send").disabled = false;
});

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  refresh();
});

for (const id of ["models", "replicas"]) $(id).addEventListener("change", () => (samples = []));
poll();
