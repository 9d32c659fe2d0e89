"""Values as people type them."""


def unquoted(text: str) -> str:
    """Without the spaces, line ends and quotes that a shell would have taken off, and an env file does not."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
