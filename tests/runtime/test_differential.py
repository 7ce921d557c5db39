"""Invariant 10: generated graphs behave the same through `Thread` as through bare LangGraph."""

from hypothesis import given, settings
from hypothesis import strategies as st
lazy from langgraph.checkpoint.postgres import PostgresSaver

from chatagent import Chat
from tests.support.differential import DifferentialHarness, graph_specs, operation_sequences


def run_operations(spec, recursion_limit, steps, create_chat):
    harness = DifferentialHarness(spec, recursion_limit, create_chat)
    with harness.chat:
        for operation, index in [("send_prompt", 0), *steps]:
            getattr(harness, operation)(index)
            harness.assert_equivalent()


case_strategies = (
    graph_specs(),
    st.sampled_from([3, 25, 25, 25]),
    operation_sequences,
)


@settings(max_examples=100)
@given(*case_strategies)
def test_thread_matches_bare_langgraph_on_sqlite(spec, recursion_limit, steps):
    run_operations(spec, recursion_limit, steps, lambda graph: Chat(":memory:", graph=graph))


def test_thread_matches_bare_langgraph_on_postgres(postgres):
    with PostgresSaver.from_conn_string(postgres) as saver:
        saver.setup()

        @settings(max_examples=15)
        @given(*case_strategies)
        def check_equivalence(spec, recursion_limit, steps):
            run_operations(spec, recursion_limit, steps, lambda graph: Chat(checkpointer=saver, graph=graph))

        check_equivalence()
