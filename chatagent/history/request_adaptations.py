"""Previewing how a request is adapted to a model's capabilities, with the code that adapts real requests."""

from chatagent.context.request import Request
from chatagent.history.snapshot import Snapshot
from chatagent.history.view import ThreadView
from chatagent.models.capabilities import predict_capabilities
from chatagent.models.message_adaptation import Adaptation, build_langchain_message, list_adaptations
from chatagent.models.specs import should_offer_tools

SYSTEM_PROMPT_ID = "system"


def preview_adaptations(view: ThreadView, snapshot: Snapshot, request: Request) -> list[Adaptation]:
    """Return the adaptations that `request` gets if it is sent from `snapshot`. No model is loaded."""
    settings, recorded_settings = snapshot.next_conditions.settings, snapshot.recorded_settings
    spec = settings.model or settings.fallback_model
    overrides = recorded_settings.get("abilities") if recorded_settings.get("model") == spec else None
    capabilities = predict_capabilities(spec, view.config.providers, overrides)
    system_fields = (
        [{"type": "system", "id": SYSTEM_PROMPT_ID, "content": request.system}] if request.system else []
    )
    messages = list(
        map(build_langchain_message, [*system_fields, *(message.fields for message in request.messages)])
    )
    return list_adaptations(
        messages, capabilities, spec, capabilities.tools and should_offer_tools(view.config, spec)
    )
