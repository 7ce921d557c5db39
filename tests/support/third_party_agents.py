"""Agents built with third-party libraries, running on a deterministic model.

A factory's `mutation` injects one regression: "prompt", "route" or "result" (a tool's). "" injects none.
"""

import json
import uuid
import warnings

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware, hook_config
from langchain.agents.middleware.types import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph_supervisor import create_handoff_tool as supervisor_handoff
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

REQUESTS = []


class PlannedModel(BaseChatModel):
    """A model that makes the tool calls in `plan` after each prompt, then echoes the last message.

    The tool call IDs are random. Each request is appended to `REQUESTS`.
    """

    plan: list = []  # noqa: RUF012 (pydantic copies it)

    @property
    def _llm_type(self):
        return "planned"

    def bind_tools(self, tools, **options):
        return self.bind(
            tools=[{"name": bound_tool.name, "description": bound_tool.description} for bound_tool in tools]
        )

    def _stream(self, messages, *args, **kwargs):
        REQUESTS.append(messages)
        prompt_index = max(index for index, message in enumerate(messages) if message.type == "human")
        called_names = {
            call["name"] for message in messages[prompt_index:] for call in getattr(message, "tool_calls", ())
        }
        if remaining_calls := [
            (name, arguments) for name, arguments in self.plan if name not in called_names
        ]:
            call = {
                "name": remaining_calls[0][0],
                "args": json.dumps(remaining_calls[0][1]),
                "id": f"call_{uuid.uuid4().hex[:9]}",
            }
            chunk = AIMessageChunk(content="", tool_call_chunks=[call | {"index": 0}])
        else:
            chunk = AIMessageChunk(content=f"So: {messages[-1].text[-40:]}")
        yield ChatGenerationChunk(message=chunk)

    def _generate(self, messages, *args, **kwargs):
        return generate_from_stream(self._stream(messages))


class EarlyExitMiddleware(AgentMiddleware):
    """Ends the turn after a tool result if `is_enabled`."""

    def __init__(self, is_enabled):
        self.is_enabled = is_enabled

    @hook_config(can_jump_to=["end"])
    def before_model(self, state, runtime):
        return {"jump_to": "end"} if self.is_enabled and state["messages"][-1].type == "tool" else None


def create_weather_tool(mutation):
    @tool
    def weather(city: str) -> str:
        """Today's weather."""
        return f"{'Rain' if mutation == 'result' else 'Sun'} in {city}"

    return weather


def build_system_prompt(mutation):
    return f"You are a {'curt' if mutation == 'prompt' else 'kind'} forecaster."


FORECAST = ("weather", {"city": "Oslo"})


def create_forecaster(mutation, *tools, **options):
    return create_agent(
        PlannedModel(plan=[FORECAST]),
        [create_weather_tool(mutation), *tools],
        system_prompt=build_system_prompt(mutation),
        **options,
    )


def build_summarizing_agent(mutation=""):
    middleware = [
        EarlyExitMiddleware(mutation == "route"),
        SummarizationMiddleware(PlannedModel(), trigger=("messages", 7), keep=("messages", 3)),
        HumanInTheLoopMiddleware({"weather": True}),
    ]
    return create_forecaster(mutation, middleware=middleware)


def build_deep_agent(mutation=""):
    subagent = {"name": "forecaster", "description": "Forecasts.", "runnable": create_forecaster(mutation)}
    plan = [
        ("write_file", {"file_path": "/notes.txt", "content": "ask about Oslo"}),
        ("task", {"description": "Forecast for Oslo", "subagent_type": "forecaster"}),
    ]
    return create_deep_agent(
        PlannedModel(plan=plan), subagents=[subagent], middleware=[EarlyExitMiddleware(mutation == "route")]
    )


def build_supervisor(mutation=""):
    agents = [create_forecaster(mutation, name="forecaster"), create_agent(PlannedModel(), name="poet")]
    destination = "poet" if mutation == "route" else "forecaster"
    handoffs = [
        supervisor_handoff(agent_name=destination, name="delegate", description="Hand it over."),
        supervisor_handoff(
            agent_name="forecaster" if mutation == "route" else "poet", name="other", description="Or."
        ),
    ]
    with warnings.catch_warnings(action="ignore"):  # langgraph_supervisor uses a deprecated agent
        return create_supervisor(agents, model=PlannedModel(plan=[("delegate", {})]), tools=handoffs)


def build_swarm(mutation=""):
    handoff = create_handoff_tool(
        agent_name="poet" if mutation == "route" else "forecaster",
        name="delegate",
        description="Hand it over.",
    )
    greeter = create_agent(PlannedModel(plan=[("delegate", {})]), [handoff], name="greeter")
    agents = [
        greeter,
        create_forecaster(mutation, name="forecaster"),
        create_agent(PlannedModel(), name="poet"),
    ]
    return create_swarm(agents, default_active_agent="greeter")


AGENT_FACTORIES = [build_summarizing_agent, build_deep_agent, build_supervisor, build_swarm]
