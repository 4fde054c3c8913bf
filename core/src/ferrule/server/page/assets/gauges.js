// The server's figures, read from /metrics each second, with the last minute of each as a line.

const NUM_POINTS = 60;
const whole = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const percent = new Intl.NumberFormat(undefined, { style: "percent", maximumFractionDigits: 1 });

class Gauge {
  #points = [];

  constructor(id, format) {
    this.element = document.getElementById(id);
    this.element.append(document.getElementById("gauge").content.cloneNode(true));
    this.format = format;
  }

  show(value, note) {
    this.element.querySelector(".value").textContent = this.format.format(value);
    this.element.querySelector(".note").textContent = note;
    this.#points = [...this.#points, value].slice(-NUM_POINTS);
    const top = Math.max(1, ...this.#points);
    const first = NUM_POINTS - this.#points.length;
    const line = this.#points.map((y, x) => `${first + x},${19.5 - (19 * y) / top}`).join(" ");
    this.element.querySelector("polyline").setAttribute("points", line);
    const area = `${first},20 ${line} ${NUM_POINTS - 1},20`;
    this.element.querySelector("polygon").setAttribute("points", area);
  }
}

async function readMetrics() {
  const response = await fetch("metrics", { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(response.statusText);
  const samples = (await response.text()).matchAll(/^vllm:(\w+)\{.*\} (\S+)$/gm);
  const metrics = Object.fromEntries([...samples].map(([, name, value]) => [name, Number(value)]));
  return { ...metrics, seconds: performance.now() / 1000 };
}

/** Runs for as long as the page is open. `report` gets whether the server answers. */
export async function watchServer(report) {
  const speed = new Gauge("speed", whole);
  const queue = new Gauge("queue", whole);
  const cache = new Gauge("cache", percent);
  const hits = new Gauge("hits", percent);
  let before;
  for (;;) {
    const now = document.hidden ? undefined : await readMetrics().catch(() => null);
    report(now !== null);
    if (now) {
      // A counter that has gone down belongs to a server that was started again.
      const rate = (name) =>
        before ? Math.max(now[name] - before[name], 0) / (now.seconds - before.seconds) : 0;
      const queries = now.prefix_cache_queries_total;
      const generated = now.generation_tokens_total;
      speed.show(rate("generation_tokens_total"), `${whole.format(generated)} generated in all`);
      queue.show(now.num_requests_waiting, `waiting, and ${now.num_requests_running} running`);
      cache.show(now.kv_cache_usage_perc, "of the KV cache");
      hits.show(now.prefix_cache_hits_total / (queries || 1), `of ${whole.format(queries)} prompt tokens`);
    }
    before = now;
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}
