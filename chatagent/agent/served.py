"""The graph that `langgraph.json` exposes to LangGraph's server, which supplies its own checkpointer."""

from chatagent.agent.graph import create_graph_builder
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.tools.toolbox import Toolbox
from chatagent.config.loader import load_config
from chatagent.config.settings import THREAD_SETTING_NAMES, Settings
from chatagent.models.client import ModelClient

# Only the model and its settings are configured, so that clients cannot access the host's files or tools.
_config = load_config()
_settings = Settings(**{name: getattr(_config, name) for name in THREAD_SETTING_NAMES})
_model = ModelClient(_config.model or "local", _config.context, _config.providers)
graph = create_graph_builder(AgentContext(_settings, _model, Toolbox(())), sources=()).compile(
    name="chatagent"
)
