// A chat with the served model. Whatever the server or the user says is shown as text.

import { watchServer } from "./gauges.js";

const $ = (selector) => document.querySelector(selector);
const turns = $("#turns");
const input = $("#prompt");

let key = "";
let messages = [];
let running = null; // the AbortController of the reply under way

function request(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  return fetch(path, { ...options, headers });
}

async function failure(response) {
  const error = (await response.json().catch(() => ({}))).error;
  return new Error(error?.message ?? error ?? `The server answered ${response.status}.`);
}

/** Shows the chat, or asks for the key. Gives whether the server let us in. */
async function open() {
  const response = await request("v1/models");
  $("#unlock").hidden = response.status !== 401;
  if (response.status === 401) {
    $("#key").select();
    return false;
  }
  if (!response.ok) throw await failure(response);
  $("#model").replaceChildren(...(await response.json()).data.map(({ id }) => new Option(id, id)));
  for (const part of ["main", "aside", "#model", "#clear"]) $(part).hidden = false;
  input.focus();
  watchServer((isUp) => ($("#status").textContent = isUp ? "" : "The server does not answer."));
  return true;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unended = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (unended + piece.value).split("\n\n");
    unended = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply was whole.");
}

// Asking for a size makes the browser lay the page out, so that is done once a frame at most.
let isAtEnd = true;
let frame = 0;

/** Scrolls to what is new, unless the reader has scrolled up. */
function follow() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    if (isAtEnd) turns.scrollTop = turns.scrollHeight;
  });
}

function write(element, text) {
  if (element.firstChild) element.firstChild.appendData(text);
  else element.append(text);
}

async function streamReply(history, article, signal) {
  const asked = { model: $("#model").value, messages: history };
  const body = JSON.stringify({ ...asked, stream: true, stream_options: { include_usage: true } });
  const began = performance.now();
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  if (!response.ok) throw await failure(response);
  let isCut = false;
  for await (const { choices: [choice], usage } of chunks(response)) {
    const { content, reasoning } = choice?.delta ?? {};
    isCut ||= choice?.finish_reason === "length";
    if (content) write(article.querySelector(".text"), content);
    if (reasoning) {
      write(article.querySelector(".reasoning"), reasoning);
      article.querySelector("details").hidden = false;
    }
    if (usage) {
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      const note = `${usage.completion_tokens} tokens in ${seconds} s`;
      article.querySelector(".note").textContent = isCut ? `${note}, and cut off there` : note;
    }
    follow();
  }
}

async function send(content) {
  const question = Object.assign(document.createElement("article"), { className: "user" });
  const article = $("#reply").content.firstElementChild.cloneNode(true);
  question.textContent = content;
  turns.append(question, article);
  isAtEnd = true;
  follow();

  const chat = messages; // "New chat" starts another
  const turn = { role: "user", content };
  setRunning(new AbortController());
  article.ariaBusy = "true";
  try {
    await streamReply([...chat, turn], article, running.signal);
  } catch (error) {
    const note = article.querySelector(".note");
    const isStopped = error.name === "AbortError";
    note.classList.toggle("error", !isStopped);
    note.textContent = isStopped ? "Stopped" : error.message;
    follow();
  }
  article.ariaBusy = "false";
  setRunning(null);
  const [text, reasoning] = [".text", ".reasoning"].map((x) => article.querySelector(x).textContent);
  if (text || reasoning) chat.push(turn, { role: "assistant", content: text, reasoning });
  else if (chat === messages) input.value ||= content; // so that it can be mended and sent again
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
  input.focus();
}

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = input.value;
  if (running || !content.trim()) return;
  input.value = "";
  send(content);
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
});

let lastTop = 0;
turns.addEventListener("scroll", () => {
  const isNearEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  isAtEnd = isNearEnd || (isAtEnd && turns.scrollTop >= lastTop);
  lastTop = turns.scrollTop;
});

$("#stop").addEventListener("click", () => running?.abort());

$("#clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  turns.replaceChildren($("#empty"));
  input.focus();
});

$("#unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  event.target.inert = true;
  const note = await open().then((isIn) => (isIn ? "" : "That key was refused."), (error) => error.message);
  event.target.inert = false;
  Object.assign($("#unlock-note"), { textContent: note, className: "error" });
  $("#key").select();
});

open().catch((error) => ($("#status").textContent = error.message));
