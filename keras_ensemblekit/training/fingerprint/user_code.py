"""A digest of the user's code that acts during training, where no fixed input can measure it.

It hashes syntax trees, so formatting, comments, docstrings, annotations, the names of local
variables and helpers, the file's location and the Python version do not change it.
"""

import ast
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

import keras

from keras_ensemblekit import backend
from keras_ensemblekit.models.signature import compute_config_digest

_LIBRARY_PACKAGES = ("keras", "keras_ensemblekit")
_TRAINING_METHODS = ("train_step", "compute_loss")  # A model's `call` is measured instead.
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind"}

type FunctionNode = ast.FunctionDef | ast.Lambda


def compute_user_code_digest(
    model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]
) -> str | None:
    """Hash the user's callbacks, optimizer, constraints and training methods, if there are any."""
    constraints = [variable.constraint for variable in model.trainable_variables]
    components = [
        *callbacks,
        *backend.get_inner_optimizers(model.optimizer),
        *filter(None, constraints),
    ]
    functions = [function for item in components for function in _find_user_functions(item)]
    functions += [
        method for method in _find_user_functions(model) if method.__name__ in _TRAINING_METHODS
    ]
    visited: set[CodeType] = set()
    tokens = [token for function in functions for token in _tokenize_function(function, visited)]
    return compute_config_digest(tokens) if tokens else None


def _find_user_functions(component: object) -> Iterator[FunctionType]:
    """Yield the methods that the user wrote for `component`, and the functions that it holds."""
    classes = type(component).__mro__
    library_classes = {base for cls in classes if not _is_user_defined(cls) for base in cls.__mro__}
    values = [component, *getattr(component, "__dict__", {}).values()]
    for cls in classes:
        if cls not in library_classes:
            # Python 3.14 adds a function to a class that has annotations.
            values += [item for name, item in vars(cls).items() if "__annotate" not in name]
    return (item for item in values if isinstance(item, FunctionType) and _is_user_defined(item))


def _is_user_defined(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARY_PACKAGES


def _tokenize_function(function: FunctionType, visited: set[CodeType]) -> Iterator[object]:
    """Yield the syntax of `function`, with its module's helpers and constants that it reads."""
    function = inspect.unwrap(function)
    if function.__code__ in visited:
        return
    visited.add(function.__code__)
    root = _find_syntax_tree(function.__code__)
    if root is None:  # There is no source, as for code passed to `exec`.
        constants = function.__code__.co_consts
        yield function.__code__.co_names, [item for item in constants if isinstance(item, float)]
        return

    local_names = {*function.__code__.co_freevars}
    for node in ast.walk(root):
        if isinstance(node, ast.arg):
            local_names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            local_names.add(node.id)
    name_indices: dict[str, int] = {}

    def tokenize_name(name: str) -> Iterator[object]:
        value = function.__globals__.get(name)
        if name in local_names:
            yield name_indices.setdefault(name, len(name_indices))
        elif isinstance(value, FunctionType) and value.__module__ == function.__module__:
            yield from _tokenize_function(value, visited)
        else:  # Globals in lower case may be counters, which change during training.
            yield repr(value) if name.isupper() and isinstance(value, int | float) else name

    def tokenize(node: object) -> Iterator[object]:
        match node:
            case ast.Expr(value=ast.Constant(value=str())):  # A docstring.
                pass
            case ast.Name(id=name) | ast.arg(arg=name):
                yield from tokenize_name(name)
            case ast.AST():
                yield type(node).__name__
                for field, value in sorted(ast.iter_fields(node)):
                    is_function_name = node is root and field == "name"
                    # A newer Python adds fields, which are empty in older code.
                    if field in _IGNORED_FIELDS or is_function_name or value in (None, []):
                        continue
                    yield field
                    yield from tokenize(value)
                yield "end"
            case list():
                for item in node:
                    yield from tokenize(item)
            case _:
                yield repr(node)

    if isinstance(root, ast.FunctionDef) and "." in function.__qualname__:
        yield function.__name__  # The name of a method decides when it is called.
    yield from tokenize(root)


def _find_syntax_tree(code: CodeType) -> FunctionNode | None:
    """Return the innermost definition of that name that contains all instructions of `code`."""
    try:
        module = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    starts = [
        (line, column)
        for line, _, column, end_column in code.co_positions()
        if line is not None and column is not None and end_column
    ]
    candidates = [
        node
        for node in ast.walk(module)  # Breadth first, so inner definitions come last.
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and all(_contains(node, start) for start in starts)
    ]
    return candidates[-1] if candidates else None


def _contains(node: FunctionNode, position: tuple[int, int]) -> bool:
    end = (node.end_lineno or node.lineno, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= position <= end
