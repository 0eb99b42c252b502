"""What each client needs to be told. The manual shows these very texts, and a benchmark runs them."""

import json
import shlex
from dataclasses import dataclass
from urllib.parse import quote

MESSAGES = [{"role": "user", "content": "Say hello."}]
# What Claude Code asks for unless it is told otherwise.
CLAUDE_CODE_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True, kw_only=True)
class Target:
    # Without /v1.
    address: str
    secret: str
    model: str
    context_length: int | None = None
    max_output_tokens: int | None = None

    @property
    def api(self) -> str:
        return f"{self.address}/v1"


def curl(target: Target) -> str:
    return _post(target, "chat/completions", messages=MESSAGES)


def embeddings_curl(target: Target) -> str:
    return _post(target, "embeddings", input="Hello.")


def rerank_curl(target: Target) -> str:
    return _post(target, "rerank", query="A greeting", documents=["Hello.", "Goodbye."])


def audio_curl(target: Target) -> str:
    return _command(
        f"curl {shlex.quote(f'{target.api}/audio/transcriptions')}",
        f"-H 'Authorization: Bearer {target.secret}'",
        f"-F {shlex.quote(f'model={target.model}')} -F file=@speech.mp3",
    )


def _post(target: Target, path: str, **fields: object) -> str:
    return _command(
        f"curl {shlex.quote(f'{target.api}/{path}')}",
        f"-H 'Authorization: Bearer {target.secret}'",
        "-H 'Content-Type: application/json'",
        f"-d {shlex.quote(_literal({'model': target.model, **fields}))}",
    )


def python(target: Target) -> str:
    return _lines(
        "from openai import OpenAI\n",
        _call("client = OpenAI", base_url=target.api, api_key=target.secret),
        _call("answer = client.chat.completions.create", model=target.model, messages=MESSAGES),
        "print(answer.choices[0].message.content)",
    )


def claude_code(target: Target) -> str:
    # An engine refuses a request whose prompt and output limit together pass its context.
    room = target.context_length and min(target.context_length // 4, CLAUDE_CODE_OUTPUT_TOKENS)
    settings = _exports(
        ANTHROPIC_BASE_URL=target.address,
        ANTHROPIC_AUTH_TOKEN=target.secret,
        ANTHROPIC_MODEL=target.model,
        ANTHROPIC_DEFAULT_HAIKU_MODEL=target.model,
        ANTHROPIC_DEFAULT_SONNET_MODEL=target.model,
        ANTHROPIC_DEFAULT_OPUS_MODEL=target.model,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=target.context_length,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=min(filter(None, (room, target.max_output_tokens)), default=None),
        CLAUDE_CODE_ATTRIBUTION_HEADER=0,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
    )
    return _lines(settings, "claude")


def codex(target: Target) -> str:
    settings = {
        "model": target.model,
        "model_context_window": target.context_length,
        "model_provider": "llmflow",
        "model_providers.llmflow.name": "llmflow",
        "model_providers.llmflow.base_url": target.api,
        "model_providers.llmflow.env_key": "LLMFLOW_API_KEY",
    }
    options = [f"-c {shlex.quote(f'{name}={_literal(value)}')}" for name, value in settings.items() if value]
    return _lines(_exports(LLMFLOW_API_KEY=target.secret), _command("codex", *options))


def lm_eval(target: Target) -> str:
    url = f"{target.address}/models/{quote(target.model)}/v1/completions"
    arguments = {"base_url": url, "model": target.model, "max_length": target.context_length}
    written = ",".join(f"{name}={value}" for name, value in arguments.items() if value)
    run = _command(
        "lm_eval --model local-completions",
        f'--model_args {shlex.quote(written)},auth_token="$OPENAI_API_KEY"',
        "--tasks gsm8k",
    )
    return _lines(_exports(OPENAI_API_KEY=target.secret), run)


def inspect_ai(target: Target) -> str:
    return _lines(
        _exports(LLMFLOW_BASE_URL=target.api, LLMFLOW_API_KEY=target.secret),
        f"inspect eval task.py --model {shlex.quote(f'openai-api/llmflow/{target.model}')} --max-retries 10",
    )


def langchain(target: Target) -> str:
    return _lines(
        "from langchain_openai import ChatOpenAI\n",
        _call("llm = ChatOpenAI", model=target.model, base_url=target.api, api_key=target.secret),
        'print(llm.invoke("Say hello.").text)',
    )


def llama_index(target: Target) -> str:
    made = _call(
        "llm = OpenAILike",
        model=target.model,
        api_base=target.api,
        api_key=target.secret,
        context_window=target.context_length,
        is_chat_model=True,
        is_function_calling_model=True,
    )
    return _lines(
        "from llama_index.llms.openai_like import OpenAILike\n", made, 'print(llm.complete("Say hello."))'
    )


def vercel(target: Target) -> str:
    return _lines(
        'import { createOpenAICompatible } from "@ai-sdk/openai-compatible";',
        'import { generateText } from "ai";\n',
        "const llmflow = createOpenAICompatible({",
        '  name: "llmflow",',
        f"  baseURL: {_literal(target.api)},",
        f"  apiKey: {_literal(target.secret)},",
        "  includeUsage: true,",
        "});",
        f"const model = llmflow({_literal(target.model)});",
        'console.log((await generateText({ model, prompt: "Say hello." })).text);',
    )


def open_webui(target: Target) -> str:
    return _exports(
        OPENAI_API_BASE_URL=target.api,
        OPENAI_API_KEY=target.secret,
        ENABLE_FORWARD_USER_INFO_HEADERS="true",
        ENABLE_OLLAMA_API="false",
    )


def librechat(target: Target) -> str:
    return _lines(
        "endpoints:",
        "  custom:",
        "    - name: llmflow",
        f"      baseURL: {_literal(target.api)}",
        f"      apiKey: {_literal(target.secret)}",
        f"      models: {{default: [{_literal(target.model)}], fetch: true}}",
        '      headers: {X-OpenWebUI-User-Email: "{{LIBRECHAT_USER_EMAIL}}"}',
    )


FRONT_ENDS = {"Open WebUI": open_webui, "LibreChat": librechat}
CLIENTS = {
    "curl": curl,
    "Python": python,
    "Claude Code": claude_code,
    "Codex": codex,
    "lm-eval": lm_eval,
    "inspect-ai": inspect_ai,
    "LangChain": langchain,
    "LlamaIndex": llama_index,
    "Vercel AI SDK": vercel,
}


def _lines(*lines: str) -> str:
    return "\n".join(lines)


def _command(*parts: str) -> str:
    return " \\\n  ".join(parts)


def _exports(**variables: object) -> str:
    known = {name: str(value) for name, value in variables.items() if value is not None}
    return _lines(*(f"export {name}={shlex.quote(value)}" for name, value in known.items()))


def _literal(value: object) -> str:
    """Text, a number or a list of them, as JSON, Python, JavaScript and TOML all read it."""
    return json.dumps(value, ensure_ascii=False)


def _call(function: str, **arguments: object) -> str:
    known = {name: value if value is True else _literal(value) for name, value in arguments.items() if value}
    return _lines(f"{function}(", *(f"    {name}={value}," for name, value in known.items()), ")")
