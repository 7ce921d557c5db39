"""The capabilities of a graph, readable from a stored thread without loading the graph or LangGraph."""

from dataclasses import dataclass

# The identity that a thread records for the built-in graph. A user graph's identity is "FILE:NAME".
BUILT_IN_IDENTITY = ""
TRIM_NODE = "trim"


@dataclass(frozen=True, slots=True)
class GraphProfile:
    """What chatagent may assume about a graph. Test a capability, not which graph it is.

    Attributes:
        has_window: The `window` channel and the context policy select the model's input, so a request can be
            previewed, and messages can be pinned or left out.
        uses_thread_settings: The model, system prompt and tools come from the thread's settings.
        has_user_state: The input schema and the channels are user-defined, so they are displayed, diffed,
            recorded and editable. Otherwise every channel except `messages` is internal.
        is_traced: The nodes are user code. Runs record a trace, and node names and stepping are offered.
        preserves_prompts: No node adds or removes a user message, so `messages` lists every prompt sent.
        streams_single_reply: All streamed text belongs to one reply, which can be stored when interrupted
            and continued later.
        interrupts_are_approvals: Every interrupt requests the approval of a tool call.
        entry_node: The node that is pending once a prompt is written, if it is known.
    """

    has_window: bool = False
    uses_thread_settings: bool = False
    has_user_state: bool = False
    is_traced: bool = False
    preserves_prompts: bool = False
    streams_single_reply: bool = False
    interrupts_are_approvals: bool = False
    entry_node: str | None = None

    def is_before_turn(self, next_nodes: tuple[str, ...]) -> bool:
        """Return whether `next_nodes` is only the entry node: a prompt is written and no node has run."""
        return next_nodes == (self.entry_node,)


BUILT_IN_PROFILE = GraphProfile(
    has_window=True,
    uses_thread_settings=True,
    preserves_prompts=True,
    streams_single_reply=True,
    interrupts_are_approvals=True,
    entry_node=TRIM_NODE,
)
USER_GRAPH_PROFILE = GraphProfile(has_user_state=True, is_traced=True)


def get_graph_profile(identity: str) -> GraphProfile:
    """Return the profile of the graph `identity`, as stored with each thread and checkpoint."""
    return BUILT_IN_PROFILE if identity == BUILT_IN_IDENTITY else USER_GRAPH_PROFILE
