"""This mock of a model's API is enough for the real SDKs and Claude Code to finish a turn.

    origin = lab.world.https("api.example.test", app=ModelApi())

It serves Anthropic's Messages, and OpenAI's Chat Completions and Responses, each whole or streamed.
"""

import json

from ebpf_egress.lab import Reply

ANSWER = "Hello from the mock model."


class ModelApi:
    """Every turn is answered with `answer`, and `calls` has the JSON body of each.

    With `key`, a request that does not carry it in `x-api-key` or as a bearer token gets a 401. With `shell`,
    a Messages client that offers the tool `Bash` is first asked to run that command, so it needs two calls.
    """

    def __init__(self, answer=ANSWER, *, key=None, shell=None):
        self.answer, self.key, self.shell = answer, key, shell
        self.calls = []

    def __call__(self, request):
        path = request.path.partition("?")[0]
        shapes = {
            "/v1/messages": self._message,
            "/v1/chat/completions": self._completion,
            "/v1/responses": self._response,
        }
        if request.method != "POST" or path not in shapes:
            return _error(404, "not_found_error", f"no such endpoint: {request.method} {path}")
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.key and self.key not in (request.headers.get("x-api-key"), bearer):
            return _error(401, "authentication_error", "invalid API key")
        self.calls.append(call := json.loads(request.body))
        whole, stream = shapes[path](call)
        if call.get("stream"):
            return Reply(iter(stream), headers={"Content-Type": "text/event-stream"})
        return _json(whole)

    def _pieces(self):
        return [self.answer[at : at + 8] for at in range(0, len(self.answer), 8)]

    def _wants_shell(self, call):
        blocks = [
            b for turn in call["messages"] if isinstance(turn["content"], list) for b in turn["content"]
        ]
        offered = any(tool.get("name") == "Bash" for tool in call.get("tools", ()))
        return self.shell and offered and not any(block["type"] == "tool_result" for block in blocks)

    def _message(self, call):
        if self._wants_shell(call):
            block = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"command": self.shell}}
            empty, stop = block | {"input": {}}, "tool_use"
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            block = {"type": "text", "text": self.answer}
            empty, stop = block | {"text": ""}, "end_turn"
            deltas = [{"type": "text_delta", "text": piece} for piece in self._pieces()]
        usage = {"input_tokens": 10, "output_tokens": 5}
        start = {"id": f"msg_{len(self.calls)}", "type": "message", "role": "assistant", "content": []}
        start |= {"model": call["model"], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return start | {"content": [block], "stop_reason": stop}, [
            _event("message_start", message=start),
            _event("content_block_start", index=0, content_block=empty),
            *(_event("content_block_delta", index=0, delta=delta) for delta in deltas),
            _event("content_block_stop", index=0),
            _event("message_delta", delta={"stop_reason": stop, "stop_sequence": None}, usage=usage),
            _event("message_stop"),
        ]

    def _completion(self, call):
        head = {"id": f"chatcmpl-{len(self.calls)}", "created": 1, "model": call["model"]}

        def chunk(delta, finish=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            document = head | {"object": "chat.completion.chunk", "choices": [choice]}
            return f"data: {json.dumps(document)}\n\n".encode()

        message = {"role": "assistant", "content": self.answer}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, [
            chunk({"role": "assistant"}),
            *(chunk({"content": piece}) for piece in self._pieces()),
            chunk({}, "stop"),
            b"data: [DONE]\n\n",
        ]

    def _response(self, call):
        part = {"type": "output_text", "text": self.answer, "annotations": []}
        item = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [part],
        }
        whole = {
            "id": f"resp_{len(self.calls)}",
            "object": "response",
            "created_at": 1,
            "model": call["model"],
        }
        whole |= {"status": "completed", "output": [item]}
        whole["usage"] = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        return whole, [
            _event("response.created", response=whole | {"status": "in_progress", "output": []}),
            _event("response.output_item.added", output_index=0, item=item | {"content": []}),
            _event("response.content_part.added", **place, part=part | {"text": ""}),
            *(_event("response.output_text.delta", **place, delta=piece) for piece in self._pieces()),
            _event("response.output_item.done", output_index=0, item=item),
            _event("response.completed", response=whole),
        ]


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def _json(document, status=200):
    return Reply(json.dumps(document).encode(), status, {"Content-Type": "application/json"})


def _error(status, kind, message):
    return _json({"type": "error", "error": {"type": kind, "message": message}}, status)
