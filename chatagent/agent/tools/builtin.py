"""The `calculator` and `clock` tools. Their names, parameters and docstrings are sent to the model."""

import ast
import math
import operator
from collections.abc import Callable
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from langchain_core.tools import BaseTool, tool

MAX_EXPRESSION_CHARACTERS = 1000
MAX_RESULT_BITS = 10_000


def _compute_bounded_power(base: float, exponent: float) -> Any:
    if isinstance(base, int) and abs(base) > 1 and base.bit_length() * exponent > 2 * MAX_RESULT_BITS:
        raise OverflowError("the result is too large")
    return base**exponent


def _round_bounded(number: float, digits: int = 0) -> float:
    return round(number, max(-300, min(digits, 300)))


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_bounded_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MATH_FUNCTION_NAMES = "sqrt exp log log2 log10 sin cos tan asin acos atan floor ceil".split()
_FUNCTIONS: dict[str, Any] = {"abs": abs, "min": min, "max": max, "round": _round_bounded}
_FUNCTIONS |= {name: getattr(math, name) for name in _MATH_FUNCTION_NAMES}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Evaluate arithmetic: + - * / // % **, sqrt, log, sin, round, pi and the like."""
    if len(expression) > MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"the expression is over {MAX_EXPRESSION_CHARACTERS} characters")
    return str(_evaluate_node(ast.parse(expression.strip().replace("^", "**"), mode="eval").body))


def clock(timezone: str = "") -> str:
    """The current date and time: local, or in an IANA time zone such as Asia/Tokyo."""
    now = datetime.now(ZoneInfo(timezone)) if timezone else datetime.now().astimezone()
    return f"{now:%A} {now.isoformat(' ', 'seconds')}"


def create_builtin_tools() -> list[BaseTool]:
    """Return `calculator` and `clock` as LangChain tools."""
    return [tool(calculator), tool(clock)]


def _evaluate_node(node: ast.expr) -> Any:
    """Evaluate an arithmetic AST node, allowing only numbers and the listed operators and names."""
    match node:
        case ast.Constant(value=int() | float() as value):
            result = value
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left_operand, op, right_operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate_node(left_operand), _evaluate_node(right_operand))
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*map(_evaluate_node, arguments))
        case _:
            raise ValueError(f"{ast.unparse(node)[:60]!r} is not arithmetic")
    if isinstance(result, int) and result.bit_length() > MAX_RESULT_BITS:
        raise OverflowError("the result is too large")
    return result
