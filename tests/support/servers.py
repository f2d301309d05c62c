"""A real llama.cpp server on loopback, a proxy that injects faults, and a mock server."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import transformers
from safetensors.torch import load_file

API_KEY = "key-of-the-test-server"


def write_gguf(directory, path):
    """Convert the SmolLM2 checkpoint in `directory` to an 8-bit GGUF file at `path`."""
    config, tokenizer = (
        transformers.AutoConfig.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    )
    writer, head_count = gguf.GGUFWriter(path, "llama"), config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(head_count)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    is_control = [token in tokenizer.added_tokens_decoder for token in range(len(tokenizer))]
    writer.add_token_types([gguf.TokenType.CONTROL if flag else gguf.TokenType.NORMAL for flag in is_control])
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in load_file(directory / "model.safetensors").items():
        array = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels, and transformers halves
            halves = array.reshape(-1, 2, config.hidden_size // head_count // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if array.ndim == 1:
            writer.add_tensor(gguf_name, array)
        else:
            writer.add_tensor(gguf_name, gguf.quantize(array, q8_0), raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def run_llama_server(program, model, name, cache_options=("--ctx-size", "2048")):
    """Start the server, and yield its port. It has four slots, by default of 512 positions each."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    options = ["--model", model, "--alias", name, "--host", "127.0.0.1", "--port", str(port), "--api-key", API_KEY]
    options += [*cache_options, "--parallel", "4", "--threads", "1"]
    with model.with_suffix(".log").open("wb") as log, subprocess.Popen([program, *options], stderr=log) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    connection = HTTPConnection("127.0.0.1", port)
                    connection.request("GET", "/health")
                    if connection.getresponse().status == 200:
                        break
                time.sleep(0.1)
            assert process.poll() is None, model.with_suffix(".log").read_text(encoding="utf-8")
            yield port
        finally:
            process.kill()


class FaultProxy(ThreadingHTTPServer):
    """A proxy. `inject_fault(body)` may edit `body`, and returns a status, `hang`, `truncate`, or None to forward."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}/v1"
        self.inject_fault = lambda body: None
        self.forwarded, self.headers, self.in_flight, self.max_in_flight = [], [], set(), 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """Ignore errors: a client disconnects once it has read one step."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        proxy, raw_body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.loads(raw_body or "{}")
        proxy.headers.append(dict(self.headers))
        fault = proxy.inject_fault(body) if body else None
        if fault == "hang":
            return time.sleep(3)
        if isinstance(fault, int):
            return self._send_reply(fault, json.dumps({"error": {"message": f"Not now, {API_KEY}."}}).encode())
        proxy.in_flight.add(self)
        proxy.max_in_flight = max(proxy.max_in_flight, len(proxy.in_flight))
        connection = HTTPConnection("127.0.0.1", proxy.upstream)
        headers = {"authorization": self.headers.get("authorization", ""), "content-type": "application/json"}
        connection.request(self.command, self.path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        content = response.read()
        proxy.in_flight.remove(self)
        if not fault:
            proxy.forwarded.append(body)
        return self._send_reply(
            response.status, content, response.headers["content-type"], is_truncated=fault == "truncate"
        )

    do_GET = do_POST

    def _send_reply(self, status, content, content_type="application/json", is_truncated=False):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", len(content))
        self.send_header("location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(content[:40] if is_truncated else content)

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    """Serves the model `mock`, whose tokens are words. `reply_text` is truncated at `context_length`.

    `override(body)` returns an error as (status, message), fields that replace those of the choice, or None.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MockHandler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}/v1", []
        self.root, self.context_length, self.reply_text = "first-weights", 10_000, "\\boxed{-1}"
        self.reports_context_length, self.truncates_prompts = True, False
        self.model_names = ["mock"]
        self.override = lambda body: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore errors: a client disconnects once it has read one step."""

    def build_response(self, body):
        self.requests.append(body)
        prompt = body.get("prompt") or " ".join(message["content"] for message in body["messages"]).split()
        prompt_tokens = len(prompt) + (0 if body.get("continue_final_message") else 2)
        if prompt_tokens >= self.context_length and self.truncates_prompts:
            prompt_tokens = self.context_length // 2 + 2
        if prompt_tokens >= self.context_length:
            return 400, f"request ({prompt_tokens} tokens) exceeds the available context size"
        if isinstance(override := self.override(body) or {}, tuple):
            return override
        words = self.reply_text.split(" ")
        max_tokens = body.get("max_tokens") or body.get("max_completion_tokens") or len(words)
        token_count = min(len(words), max_tokens, self.context_length - prompt_tokens)
        message = {"content": " ".join(words[:token_count])}
        choice = {"message": message, "delta": message, "logprobs": build_logprobs(-0.5, token_count)}
        choice["finish_reason"] = "stop" if token_count == len(words) else "length"
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": token_count}
        return 200, {"choices": [choice | override], "usage": usage}


def build_logprobs(yes_logprob, token_count=1):
    top_logprobs = [{"token": "Yes", "id": 1, "logprob": yes_logprob}, {"token": "No", "id": 2, "logprob": -2.0}]
    return {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}] * token_count}


class _MockHandler(_Handler):
    def do_GET(self):
        card = {"root": self.server.root}
        card |= {"max_model_len": self.server.context_length} if self.server.reports_context_length else {}
        self._send_reply(200, json.dumps({"data": [card | {"id": name} for name in self.server.model_names]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, response = self.server.build_response(body)
        if status != 200:
            self._send_reply(status, json.dumps({"error": {"message": response}}).encode())
        elif body.get("stream"):
            self._send_reply(200, f"data: {json.dumps(response)}\n\ndata: [DONE]\n\n".encode(), "text/event-stream")
        else:
            self._send_reply(200, json.dumps(response).encode())
