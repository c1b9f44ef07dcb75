"""Looks up the classes that the active copy of PEFT has for a method."""

from typing import Any


def has_method(method: str) -> bool:
    from peft import PeftType

    return method in PeftType.__members__


def config_class_of(method: str) -> Any:
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftType

    return PEFT_TYPE_TO_CONFIG_MAPPING[PeftType(method)]


def tuner_class_of(method: str) -> Any:
    from peft import PEFT_TYPE_TO_TUNER_MAPPING, PeftType

    return PEFT_TYPE_TO_TUNER_MAPPING[PeftType(method)]


def is_prompt_learning(config_class: Any) -> bool:
    from peft import PromptLearningConfig

    return issubclass(config_class, PromptLearningConfig)
