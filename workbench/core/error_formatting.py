"""One-line summaries of third-party exceptions, for use in error messages."""

import textwrap

MAX_SUMMARY_LENGTH = 300


def summarize_error(error: BaseException, include_type: bool = False) -> str:
    """Return the message's first paragraph on one line, shortened and without a final period."""
    text = f"no {error}" if isinstance(error, KeyError) else str(error)
    paragraph = text.strip().partition("\n\n")[0][: 2 * MAX_SUMMARY_LENGTH]
    summary = textwrap.shorten(paragraph, MAX_SUMMARY_LENGTH, placeholder=" ...").rstrip(".")
    type_name = type(error).__name__
    return f"{type_name}: {summary}" if include_type and summary else summary or type_name
