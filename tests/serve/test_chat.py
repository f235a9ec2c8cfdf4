"""A vlm behind OpenAI's client answers as `predict` and plain transformers do."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import openai
import pytest
import vlm_helpers as helpers
from serve_helpers import PATIENCE, blank, serving, until, unvisited_url

import modelyard
from modelyard.tasks.vlm.runners.generation import Generation

QUESTION = "What is it?"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a run whose adapter changes nothing, so that its base is the reference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("served"))
        sections = {"train": {"steps": 1, "batch_size": 2}, "optimizer": {"lr": 1e-20}}
        records = helpers.mixed("idefics3")[:2]
        modelyard.train(helpers.config("idefics3", records, **sections), "run")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder / "run", key="sesame", prompt=QUESTION, max_new_tokens=12) as client:
        client.headers["Authorization"] = "Bearer sesame"
        yield client


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": PATIENCE, "http_client": direct}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", **options) as client:
        yield client


@pytest.fixture
def ask(client):
    def ask(messages=HELLO, model="run", **options):
        return client.chat.completions.create(model=model, messages=messages, **options)

    return ask


def user(*parts):
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return {"role": "user", "content": parts}


def image(source, **more):
    if not isinstance(source, str):
        data = source if isinstance(source, bytes) else source.read_bytes()
        source = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": source, **more}}


def said(completion):
    return completion.choices[0].message.content


def pieces(chunks):
    return [text for each in chunks if each.choices and (text := each.choices[0].delta.content)]


def test_every_route_answers_as_predict(server, ask, folder):
    model, photo = modelyard.load(folder / "run", max_new_tokens=12), folder / "a.png"
    (usual,) = model.predict(photo, prompt=QUESTION)
    (other,) = model.predict(photo, prompt="Why?", max_new_tokens=4)
    assert usual["answer"] != other["answer"]
    assert said(ask([user(image(photo), QUESTION)])) == usual["answer"]
    result = server.post("/predict", content=photo.read_bytes()).json()
    assert result == usual | {"input": "<body>"}
    files = [("file", ("a.png", photo.read_bytes())), ("file", ("cut", photo.read_bytes()[:99]))]
    good, bad = server.post(
        "/predict?max_new_tokens=4", files=files, data={"prompt": "Why?"}
    ).json()
    assert good == other | {"input": "a.png"} and "damaged image" in bad["error"]
    for query in ("max_new_tokens=0", "max_new_tokens=a", "prompt=<video>", "prompt=a&prompt=b"):
        assert server.post(f"/predict?{query}", content=photo.read_bytes()).status_code == 400


def test_a_conversation_is_answered_and_counted_as_by_transformers(ask, folder):
    a, b = folder / "a.png", folder / "b.png"
    system = {"role": "system", "content": "Be brief."}
    record = helpers.chat("<image>What is it?", "Noise", "And <image>?", "", images=[a, b])
    record["messages"].insert(0, system)
    model, processor = helpers.stock(helpers.tiny("idefics3"))
    earlier = {"role": "assistant", "content": "Noise", "refusal": None, "tool_calls": None}
    messages = [system, user(image(a), QUESTION), earlier, user("And ", image(b), "?")]

    whole = ask(messages, max_completion_tokens=20)
    assert said(whole) == helpers.stock_answer(model, processor, record, 20)
    prompt = helpers.stock_inputs(processor, record, prompt=True)["input_ids"].shape[1]
    counts = {"prompt_tokens": prompt, "completion_tokens": 20, "total_tokens": prompt + 20}
    assert whole.usage.to_dict() == counts and whole.choices[0].finish_reason == "length"

    chunks = list(ask(messages, max_tokens=20, stream=True, stream_options={"include_usage": True}))
    assert "".join(pieces(chunks)) == said(whole) and len(pieces(chunks)) > 1
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].usage == whole.usage
    assert chunks[-2].choices[0].finish_reason == "length"


def test_requests_in_one_batch_keep_their_own_settings(server, ask):
    settings = [
        {"max_tokens": 3},
        {"temperature": 1.5, "seed": 1},
        {"temperature": 1.5, "seed": 2},
        {"temperature": 1.5, "top_p": 0},
        {"stop": said(ask())[4]},
    ]
    alone = [ask(**each) for each in settings]
    assert len(set(map(said, alone))) == 5 and said(alone[3]) == said(ask())
    assert alone[4].choices[0].finish_reason == "stop"
    with ThreadPoolExecutor(8) as pool, server.held_up() as sizes:
        pool.submit(ask)
        until(lambda: sizes)
        together = [pool.submit(ask, **each) for each in settings]
        until(lambda: server.waiting() == 5)
    assert sizes == [1, 5] and [each.result().choices for each in together] == [
        each.choices for each in alone
    ]


@pytest.mark.parametrize("stream", [True, False])
def test_text_comes_as_it_is_made_and_a_client_that_leaves_stops_it(server, stream, monkeypatch):
    answers, left = [], threading.Event()

    def add(answer, token, usual=Generation.add):
        if answer.tokens and answer.decoding.max_new_tokens == 2000:
            answers.append(answer)
            left.wait(PATIENCE)
        usual(answer, ord("x") - ord("!"))  # The vocabulary begins with ASCII, from "!".

    monkeypatch.setattr(Generation, "add", add)
    with closing(server.connection()) as connection:
        body = json.dumps({"messages": HELLO, "stream": stream, "max_tokens": 2000})
        connection.request("POST", "/v1/chat/completions", body, {**server.headers})
        until(lambda: answers)
        if stream:
            with connection.getresponse() as response:
                assert any(b'"content": "x"' in line for line in response)
    until(lambda: server.queued() == 0)
    left.set()
    until(lambda: answers[0].finish_reason)
    assert (answers[0].finish_reason, len(answers[0].tokens)) == ("cancelled", 2)


def test_a_failure_in_a_stream_reaches_the_client(ask, monkeypatch):
    monkeypatch.setattr(Generation, "add", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="The server failed"):
        list(ask(stream=True))


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"model": "another"}, "model"),
        ({"n": 2}, "n"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"logprobs": True}, "logprobs"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format.type"),
        ({"extra_body": {"images": ["a.png"]}}, "images"),
        ({"extra_query": {"seed": 1}}, "seed"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 2049}, "max_completion_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * 2}, "messages.1.role"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}, "messages"),
        ({"messages": [HELLO[0] | {"name": "Ann"}]}, "messages.0.name"),
        ({"messages": [user("<image>")]}, "messages.0.content"),
        ({"messages": [user("<|im_end|>")]}, None),
        ({"messages": [user("a" * 3000)], "stream": True}, "messages"),
        ({"messages": [user("a" * 3_000_000)]}, "messages"),
        ({"messages": [user({"type": "video", "video": "a.mp4"})]}, "messages.0.content.0"),
        ({"messages": [user(image(b"text"))]}, "messages.0.content.0"),
        ({"messages": [user(image(blank(9000, 8000)))]}, "messages.0.content.0"),
        ({"messages": [user(*[image(blank(8, 8))] * 65)]}, "messages.0.content.64"),
        ({"messages": [user(image(b"", detail="low"))]}, "messages.0.content.0.image_url.detail"),
    ],
)
def test_what_is_not_honoured_is_refused(ask, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(**options)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_values_that_ask_for_nothing_are_taken(ask):
    idle = {"n": 1, "frequency_penalty": 0, "logprobs": False, "tools": None, "temperature": 0}
    assert said(ask(**idle)) == said(ask())


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 400), (b"[]", 400), (b"\xff", 400), (b"[" * 99_999, 400), (b"[]," * 999_999, 413)],
    ids=["empty", "list", "binary", "deep", "wide"],
)
def test_a_body_that_is_no_request_is_refused(server, body, status):
    assert server.post("/v1/chat/completions", content=body).status_code == status


def test_no_path_or_url_is_read(ask, folder):
    with unvisited_url() as url:
        for name in (str(folder / "a.png"), (folder / "a.png").as_uri(), url):
            for part in (image(name), {"type": "image", "image": name}, {"image": name}):
                with pytest.raises(openai.BadRequestError):
                    ask([user(part, QUESTION)])


def test_the_model_is_listed_for_those_with_the_key(client):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("run").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_an_export_answers_as_its_run_and_needs_a_prompt(ask, folder, here):
    modelyard.export(folder / "run", "merged", "hf", merge=True)
    with serving("merged", max_new_tokens=12) as other:
        answer = other.post("/v1/chat/completions", json={"messages": HELLO}).json()
        refused = other.post("/predict", content=blank(8, 8))
    assert answer["choices"][0]["message"]["content"] == said(ask())
    assert refused.status_code == 400 and "parameter prompt" in refused.text


@pytest.mark.parametrize("stage", ["rm", "pretrain"])
def test_a_model_that_answers_no_questions_is_refused(stage, here):
    card = {"format": 1, "task": "vlm", "settings": {"stage": stage}}
    Path("card.json").write_text(json.dumps(card))
    Path("adapter_config.json").touch()
    with pytest.raises(modelyard.InputError, match="cannot be served"), serving(here):
        pass
