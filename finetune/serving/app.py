"""The routes of the server."""

import asyncio
import base64
import hashlib
import hmac
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finetune.prediction.base import BasePredictor, codec_of, task_name_of
from finetune.schema import Json
from finetune.scores import strict_json
from finetune.serving.batching import Batches, Job, Refused
from finetune.serving.inputs import description_of, plain_inputs
from finetune.settings.serving import ServingSettings
from finetune.version import __version__

_PAGE = Path(__file__).with_name("page.html")
_SECONDS_FOR_A_BODY = 30
_LONGEST_WARNING = 500
_MOST_STOPS = 16  # each is looked for after every token

Body = TypeVar("Body", bound=BaseModel)
Handler = Callable[[Request], Awaitable[Response]]


class Prediction(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    inputs: list[Any] = Field(description="Texts, pairs of texts or rows. /info shows one.")
    top_k: int | None = Field(None, ge=1, description="Add so many of the likeliest answers.")
    probabilities: bool | None = Field(None, description="Add every label's probability.")
    min_precision: float | None = Field(None, description="Withhold the answers that are too unsure for this.")
    max_new_tokens: int | None = Field(None, ge=1, description="The tokens in the longest generated text.")
    temperature: float | None = Field(None, description="Above 0, each token is drawn at random.")
    top_p: float | None = Field(None, description="Draw only among the likeliest tokens with this much probability.")
    seed: int | None = Field(None, description="Draw the same text for the same input every time.")
    stop: str | Annotated[list[str], Field(max_length=_MOST_STOPS)] | None = Field(
        None, description="End each text before the first of these."
    )
    embed_as: Literal["query", "document"] | None = Field(None, description="Put that prompt before each text.")


class Embedding(BaseModel):
    model_config = ConfigDict(strict=True)

    input: str | list[str]
    model: str | None = Field(None, description="Ignored: the server has one.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="Only the model's own number.")
    embed_as: Literal["query", "document"] | None = Field(None, description="Put that prompt before each text.")


class _Service:
    def __init__(self, predictor: BasePredictor, name: str, settings: ServingSettings, key: str | None) -> None:
        self._predictor, self._name, self._settings, self._key = predictor, name, settings, key
        self._described = description_of(task_name_of(predictor), codec_of(predictor))
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        own: Json = {"namespace": "finetune", "registry": registry}
        self._requests = prometheus.Counter("requests", "Requests, by their status.", ["path", "status"], **own)
        self._seconds = prometheus.Histogram("request_seconds", "Until a request's answer.", ["path"], **own)
        self._truncated = prometheus.Counter("truncated_inputs", "Inputs that were cut to fit the model.", **own)
        sizes = prometheus.Histogram("batch_inputs", "Inputs in a batch.", buckets=[2**n for n in range(9)], **own)
        self.batches = Batches(predictor, settings, sizes.observe)
        prometheus.Gauge("waiting_inputs", "Inputs in the queue.", **own).set_function(lambda: self.batches.waiting)

    def guarded(self, path: str, handler: Handler) -> Handler:
        """With the key, the metrics, and refusals in OpenAI's form."""

        async def handle(request: Request) -> Response:
            began = time.monotonic()
            try:
                self._check_key(request)
                response = await handler(request)
            except Refused as refusal:
                headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(refusal.status)
                response = _json({"error": {"message": str(refusal)}}, refusal.status, headers)
            self._requests.labels(path, response.status_code).inc()
            self._seconds.labels(path).observe(time.monotonic() - began)
            return response

        handle.__name__, handle.__doc__ = handler.__name__, handler.__doc__
        return handle

    async def predict(self, request: Request) -> Response:
        """A record for each input, in order. The header Finetune-Truncated lists those that were cut."""
        given = await self._body(request, Prediction, {"inputs": [self._described["input"]]})
        options = {name: value for name, value in given if value is not None and value is not False}
        job = await self._answer(request, options.pop("inputs"), options)
        return _json(job.records, headers=_notes(job))

    async def embeddings(self, request: Request) -> Response:
        """As OpenAI's."""
        given = await self._body(request, Embedding, {"input": ["..."]})
        texts = [given.input] if isinstance(given.input, str) else given.input
        job = await self._answer(request, texts, {"embed_as": given.embed_as} if given.embed_as else {})
        vectors = [record["embedding"] for record in job.records]
        if vectors and given.dimensions not in (None, len(vectors[0])):
            raise Refused(422, f"This model's embeddings have {len(vectors[0])} dimensions. Leave dimensions out.")
        if given.encoding_format == "base64":
            vectors = [base64.b64encode(np.asarray(each, "<f4").tobytes()).decode() for each in vectors]
        data = [{"object": "embedding", "index": place, "embedding": each} for place, each in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.tokens)
        return _json({"object": "list", "data": data, "model": self._name, "usage": usage}, headers=_notes(job))

    async def info(self, request: Request) -> Response:
        """The model's task and labels, the form of an input, and the limits."""
        limits = {name: getattr(self._settings, name) for name in ("max_body", "max_inputs", "max_queue")}
        return _json({"model": self._name, **self._described, "limits": limits, "version": __version__})

    async def metrics(self, request: Request) -> Response:
        """For Prometheus."""
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def _answer(self, request: Request, inputs: list, options: Json) -> Job:
        if len(inputs) > self._settings.max_inputs:
            raise Refused(422, f"A request may have {self._settings.max_inputs} inputs (--max-inputs). Split it.")
        job = await self.batches.answer(
            plain_inputs(self._predictor, self._described["input"], inputs), options, request.is_disconnected
        )
        self._truncated.inc(len(job.truncated))
        return job

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._key.encode())
        ):
            raise Refused(401, "Send the server's key in the header Authorization: Bearer KEY.")

    async def _body(self, request: Request, kind: type[Body], example: Json) -> Body:
        most, content = self._settings.max_body, bytearray()
        too_large = 413, f"A request may have {most} bytes (--max-body). Split it."
        if int(request.headers.get("content-length", 0)) > most:
            raise Refused(*too_large)
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for chunk in request.stream():
                    content += chunk
                    if len(content) > most:
                        raise Refused(*too_large)
            return kind.model_validate_json(content)
        except ClientDisconnect:
            raise Refused(400, "The request was cut off.") from None
        except TimeoutError:
            raise Refused(408, f"The body did not arrive within {_SECONDS_FOR_A_BODY} seconds.") from None
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"][:1])) or "The body"
            raise Refused(422, f"{where}: {first['msg']}. The body looks like {json.dumps(example)}.") from None


def make_app(predictor: BasePredictor, name: str, settings: ServingSettings, key: str | None) -> FastAPI:
    app = FastAPI(title="finetune", version=__version__, docs_url=None, redoc_url=None)  # those load outside scripts
    service = _Service(predictor, name, settings, key)
    app.state.batches = service.batches
    posts: dict[str, tuple[Handler, type[BaseModel]]] = {"/predict": (service.predict, Prediction)}
    if task_name_of(predictor) == "similarity":
        posts["/v1/embeddings"] = service.embeddings, Embedding
    refusals: dict[int | str, Json] = {
        status: {"description": f"{reason}. `error.message` says more."}
        for status, reason in {401: "No key", 413: "Too large", 422: "Not valid", 503: "Too busy"}.items()
    }
    for path, (handler, body) in posts.items():
        # The handlers read the body themselves, to refuse a large one before it is in memory.
        described = {"required": True, "content": {"application/json": {"schema": body.model_json_schema()}}}
        app.post(path, responses=refusals, openapi_extra={"requestBody": described})(service.guarded(path, handler))
    for path, handler in (("/info", service.info), ("/metrics", service.metrics)):
        app.get(path)(service.guarded(path, handler))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. This model takes a POST to {' or '.join(posts)}."
        return _json({"error": {"message": message}}, error.status_code, error.headers)

    @app.get("/health")
    async def health() -> Response:
        """It needs no key."""
        return _json({"status": "ok"})

    text = _PAGE.read_text(encoding="utf-8")
    policy = {"Content-Security-Policy": _policy_for(text)}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(text, headers=policy, media_type="text/html")

    return app


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(strict_json(content), status, headers, "application/json")


def _notes(job: Job) -> dict[str, str]:
    warning = json.dumps(" ".join(job.warnings)[:_LONGEST_WARNING])[1:-1].replace("\x7f", "").strip()
    notes = {"Finetune-Truncated": ",".join(map(str, job.truncated)), "Finetune-Warning": warning}
    return {name: value for name, value in notes.items() if value}


def _policy_for(page: str) -> str:
    """Nothing but the page's own style and script."""
    parts = re.findall(r"<(style|script)>(.*?)</\1>", page, re.S)
    hashes = ((kind, base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()) for kind, code in parts)
    allowed = "".join(f"{kind}-src 'sha256-{digest}'; " for kind, digest in hashes)
    return f"default-src 'none'; {allowed}connect-src 'self'; base-uri 'none'; form-action 'none'"
