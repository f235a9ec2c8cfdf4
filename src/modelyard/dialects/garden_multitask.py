from modelyard.dialects.foreign import Foreign


def recognises(file: Foreign) -> bool:
    return False
