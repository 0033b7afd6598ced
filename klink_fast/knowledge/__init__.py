"""What a language model knows of the sensors and the labels: prompts, their features, a cache."""

from klink_fast.knowledge.cache import export_cache, import_cache
from klink_fast.knowledge.encoding import DEFAULT_TEXT_ENCODER, encode
from klink_fast.knowledge.features import Knowledge, build_knowledge, knowledge_graph
from klink_fast.knowledge.prompts import label_prompts

__all__ = [
    "DEFAULT_TEXT_ENCODER",
    "Knowledge",
    "build_knowledge",
    "encode",
    "export_cache",
    "import_cache",
    "knowledge_graph",
    "label_prompts",
]
