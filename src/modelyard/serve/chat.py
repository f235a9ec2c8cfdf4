"""OpenAI's routes: /v1/chat/completions and /v1/models."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from modelyard.serve.batcher import Job
from modelyard.serve.chat_request import ChatRequest
from modelyard.serve.responses import HttpError, as_json
from modelyard.serve.vlm import Reply, VlmService
from modelyard.tasks.vlm.predict import Question
from modelyard.tasks.vlm.text.encoder import TooLong


def add_routes(app: FastAPI, service: VlmService) -> None:
    model = {"id": service.name, "object": "model", "created": int(time.time())}
    model["owned_by"] = "modelyard"

    @app.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [model]})

    @app.get("/v1/models/{name}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            raise _unknown_model(service, 404)
        return as_json(model)

    @app.post("/v1/chat/completions")
    async def completions(request: Request) -> Response:
        if name := next(iter(request.query_params), None):
            raise HttpError(400, f"{name:.60}: parameters go in the JSON body.", param=name[:60])
        chat = ChatRequest.parse(await request.body())
        if chat.model not in (None, service.name):
            raise _unknown_model(service, 400)
        job = await service.submit(lambda: _question(chat, service), request.state.held)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        head["model"] = service.name
        if chat.stream:
            with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
            events, headers = _events(job, head, with_usage), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        reply = await job.result()
        choices = _choices(reply.finish_reason, message=_message(reply.text))
        usage = _usage(job.item, reply)
        return as_json(head | {"object": "chat.completion", "choices": choices, "usage": usage})


def _unknown_model(service: VlmService, status: int) -> HttpError:
    message = f"model: this server has only the model {service.name}."
    return HttpError(status, message, param="model", code="model_not_found")


def _question(chat: ChatRequest, service: VlmService) -> Question:
    param = "max_completion_tokens" if chat.max_tokens is None else "max_tokens"
    decoding = chat.decoding(service.answer_length(getattr(chat, param), param))
    try:
        return service.question(chat.record(service.limits), decoding)
    except TooLong as error:
        raise HttpError(400, str(error), param="messages", code="context_length_exceeded") from None


async def _events(job: Job, head: dict[str, Any], with_usage: bool) -> AsyncIterator[str]:
    """Server-sent events, with a chunk for each token that adds to the text."""
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

    def chunk(finish_reason: str | None, delta: dict[str, str]) -> str:
        return _event(head | {"choices": _choices(finish_reason, delta=delta)})

    yield chunk(None, _message(""))
    sent = 0
    try:
        async for reply in job.reports():
            if added := reply.text[sent:]:  # After a failed batch, the same text comes again.
                sent += len(added)
                yield chunk(None, {"content": added})
    except HttpError as error:
        yield _event(error.body)
        return
    yield chunk(reply.finish_reason, {})
    if with_usage:
        yield _event(head | {"choices": [], "usage": _usage(job.item, reply)})
    yield "data: [DONE]\n\n"


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _message(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}


def _choices(finish_reason: str | None, **said: Any) -> list[dict[str, Any]]:
    return [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]


def _usage(question: Question, reply: Reply) -> dict[str, int]:
    counts = {"prompt_tokens": len(question.prompt), "completion_tokens": reply.tokens}
    return counts | {"total_tokens": sum(counts.values())}
