"""A fake LangChain chat model that is controlled by its prompt and records its requests."""

import asyncio
import json

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from chatagent.records import NOTES_END


def build_tool_call_prompt(*calls):
    """Return a prompt that makes `ScriptedModel` or `ProviderServer` emit these (name, arguments) calls."""
    return "CALL " + json.dumps(calls)


def build_write_prompt(*paths):
    return build_tool_call_prompt(
        *(("write_file", {"path": path, "content": f"text of {path}"}) for path in paths)
    )


def get_texts(messages):
    return [message.content for message in getattr(messages, "messages", messages)]


class ScriptedModel(BaseChatModel):
    """A model that replies "re: PROMPT", or with the tool calls from `build_tool_call_prompt`.

    Attributes:
        requests: The messages of each request so far.
        next_failure: How the next request fails: "fail" raises before the first chunk, "break" raises after
            it, and "hang" blocks after it until cancelled.
    """

    requests: list = []  # noqa: RUF012 (pydantic copies it)
    next_failure: str = ""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate_chunks(self, messages):
        """Yield the reply's chunks. None tells `_astream` to block."""
        self.requests.append(list(messages))
        failure, self.next_failure = self.next_failure, ""
        last_message = messages[-1]
        prompt = last_message.text.rpartition(NOTES_END)[2]
        if failure == "fail":
            raise RuntimeError("the model is down")
        if last_message.type == "human" and prompt.startswith("CALL ") and not failure:
            for index, (name, arguments) in enumerate(json.loads(prompt[5:])):
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                call = {
                    "name": name,
                    "args": text,
                    "id": f"call-{len(self.requests)}-{index}",
                    "index": index,
                }
                yield AIMessageChunk(content="", tool_call_chunks=[call])
            return
        yield AIMessageChunk(content="re: ")
        if failure == "break":
            raise RuntimeError("the stream broke")
        yield None if failure == "hang" else AIMessageChunk(content=prompt)

    async def _astream(self, messages, *args, **kwargs):
        for chunk in self._generate_chunks(messages):
            yield ChatGenerationChunk(message=chunk or await asyncio.Event().wait())

    def _stream(self, messages, *args, **kwargs):
        return (ChatGenerationChunk(message=chunk) for chunk in self._generate_chunks(messages))

    def _generate(self, messages, *args, **kwargs):
        return generate_from_stream(self._stream(messages))


def get_stored_draft(thread):
    return "\n\n".join(thread.view.metadata.drafts.values())
