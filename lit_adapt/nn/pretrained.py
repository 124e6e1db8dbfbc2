"""Loading and saving of transformers models. Missing weights are an error unless a new head is requested."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from tokenizers.processors import TemplateProcessing

from lit_adapt.config.trust import TRUST_VARIABLE, is_remote_code_trusted
from lit_adapt.errors import UserError

DEFAULT_MAX_LENGTH = 512
_UNLIMITED = 2**30
_CLASS_HEAD_NAMES = (
    "classif",
    "pooler",
    "score",
    "sequence_summary",
    "logits_proj",
    "seq_relationship",
    "qa_outputs",
    "span_match",
)
_ARCHITECTURE_NAMES = {"masked": "an encoder", "causal": "a decoder", "span_corruption": "an encoder-decoder"}


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' load reports and progress bars. `load_weights` checks what they report."""
    logging = transformers.logging
    level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()


def _load_pretrained(auto_class: Any, directory: Path | str, **options: Any) -> Any:
    try:
        with silence_transformers():
            return auto_class.from_pretrained(
                directory, trust_remote_code=is_remote_code_trusted(), **options
            )
    except Exception as error:  # each file format's reader raises its own exception types
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{directory} requires custom code, which was not run. "
                f"If you trust it, set {TRUST_VARIABLE}=1."
            ) from error
        # torch's message for a pickle recommends weights_only=False, which is unsafe.
        is_pickle = isinstance(error, UnpicklingError)
        cause = "its pickle is not plain weights" if is_pickle else str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load {directory} ({type(error).__name__}: {cause}). Give a complete transformers model."
        ) from error


def load_tokenizer(directory: Path | str) -> Any:
    """Load the tokenizer in `directory`, with the EOS token for padding if it has no padding token."""
    tokenizer = _load_pretrained(transformers.AutoTokenizer, directory)
    # Without tokenizer files, transformers builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{directory} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    if tokenizer.pad_token_id is None:
        if tokenizer.eos_token_id is None:
            raise UserError(
                f"{directory} has neither a padding token nor an end token. Give its tokenizer one."
            )
        tokenizer.pad_token = tokenizer.eos_token
    if len(tokenizer) > (vocab_size := getattr(load_config(directory), "vocab_size", _UNLIMITED)):
        raise UserError(
            f"{directory} has {len(tokenizer):,} tokens but {vocab_size:,} embeddings. "
            "Call model.resize_token_embeddings(len(tokenizer)) before saving it."
        )
    _add_pair_separator(tokenizer)
    return tokenizer


def _add_pair_separator(tokenizer: Any) -> None:
    """If `tokenizer` adds no special tokens, as a decoder's may, separate a pair's texts by its EOS token."""
    if (
        tokenizer.eos_token
        and tokenizer.num_special_tokens_to_add(True) == tokenizer.num_special_tokens_to_add() == 0
    ):
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="$A",
            pair=["$A", tokenizer.eos_token, "$B"],
            special_tokens=[(tokenizer.eos_token, tokenizer.eos_token_id)],
        )


def load_config(directory: Path | str) -> Any:
    """Load the model config in `directory`."""
    return _load_pretrained(transformers.AutoConfig, directory)


def resolve_objective(config: Any, requested: str = "auto") -> str:
    """Return the `requested` pretraining objective, or for `auto` the one that `config` was pretrained with.

    Raises `UserError` if the model does not support `requested`.
    """
    is_decoder = getattr(config, "is_decoder", False)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    if config.is_encoder_decoder:
        native_objective = "span_corruption"
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_masked:
        native_objective = "causal"
    else:
        native_objective = "masked"
    if requested == "next_sentence" and config.model_type != "bert":
        raise UserError(
            f"{config.name_or_path} is not a BERT model, so it has no next-sentence head. Remove objective."
        )
    if requested not in ("auto", "next_sentence", native_objective):
        raise UserError(
            f"{config.name_or_path} is {_ARCHITECTURE_NAMES[native_objective]}, "
            f"so its objective is {native_objective}, not {requested}."
        )
    return native_objective if requested == "auto" else requested


def is_class_head(name: str) -> bool:
    """Return whether the parameter or module `name` belongs to a task head or a pooler."""
    return any(substring in name for substring in _CLASS_HEAD_NAMES)


def get_position_limit(model: Any) -> int:
    """Return the maximum sequence length of `model`, including special tokens."""
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit is None or limit <= 0:
        return _UNLIMITED
    position_embeddings = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_idx = getattr(position_embeddings, "padding_idx", None)
    return limit if padding_idx is None else limit - padding_idx - 1  # 512 for RoBERTa's 514


def resolve_max_length(directory: Path | str, requested: int | None) -> int:
    """Return `requested` or the default. Raise `UserError` if it exceeds the limit of the model."""
    config = load_config(directory)
    with torch.device("meta"), silence_transformers():
        limit = get_position_limit(
            transformers.AutoModel.from_config(config, trust_remote_code=is_remote_code_trusted())
        )
    if requested and requested > limit:
        raise UserError(f"max_length is {requested}, but {directory} takes at most {limit} tokens. Lower it.")
    return requested or min(limit, DEFAULT_MAX_LENGTH)


def get_default_max_length(model: Any) -> int:
    """Return the sequence length for `model` when `max_length` is not set."""
    return min(get_position_limit(model), DEFAULT_MAX_LENGTH)


def load_weights(auto_class: Any, directory: Path | str, **options: Any) -> tuple[Any, list[str]]:
    """Return the model in `directory` in float32, and the names of the head weights that were missing."""
    model, loading_info = _load_pretrained(
        auto_class,
        directory,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    missing_names = sorted(
        [*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])]
    )
    prefix = "" if model is model.base_model else f"{model.base_model_prefix}."
    if encoder_names := [name for name in missing_names if name.startswith(prefix) and "pooler." not in name]:
        raise UserError(
            f"{directory} lacks {len(encoder_names)} of the encoder's weights, such as {encoder_names[0]}. "
            "Check that its weights match its config.json and carry no extra prefix."
        )
    return model, missing_names


def load_encoder(directory: Path | str) -> Any:
    """Load the base model in `directory`, without a head."""
    return load_weights(transformers.AutoModel, directory)[0]


def load_language_model(directory: Path | str, objective: str = "auto", *, new_head: bool = False) -> Any:
    """Load the model in `directory` with the head for `objective`, which may be missing with `new_head`."""
    objective = resolve_objective(load_config(directory), objective)
    auto_class = {
        "masked": transformers.AutoModelForMaskedLM,
        "next_sentence": transformers.AutoModelForPreTraining,
        "causal": transformers.AutoModelForCausalLM,
        "span_corruption": transformers.AutoModelForSeq2SeqLM,
    }[objective]
    model, missing_names = load_weights(auto_class, directory)
    # Masked-LM training discards the next-sentence head, which is small and retrains quickly.
    if (missing_names := [name for name in missing_names if not is_class_head(name)]) and not new_head:
        head = "masked-LM" if objective in ("masked", "next_sentence") else "language-model"
        raise UserError(
            f"{directory} has no trained {head} head (it lacks {missing_names[0]}). Use the pretrained model "
            "it came from, or train a head from random weights in an adaptation step, with new_head=true."
        )
    # Flan-T5's loaded config wrongly has tied embeddings, and resizing or peft would then tie them.
    model.config.tie_word_embeddings = (
        model.get_output_embeddings().weight is model.get_input_embeddings().weight
    )
    return model


def load_masked_lm(directory: Path | str, *, new_head: bool = False) -> Any:
    """Load the masked LM in `directory`. Raise `UserError` if it is not an encoder."""
    if (native_objective := resolve_objective(load_config(directory))) != "masked":
        raise UserError(
            f"{directory} is {_ARCHITECTURE_NAMES[native_objective]}, which has no masked-LM head. "
            "Use a BERT-style encoder."
        )
    return load_language_model(directory, new_head=new_head)


def load_seq2seq(directory: Path | str) -> Any:
    """Load the encoder-decoder in `directory`. Raise `UserError` for another architecture."""
    if (native_objective := resolve_objective(load_config(directory))) != "span_corruption":
        raise UserError(
            f"{directory} is {_ARCHITECTURE_NAMES[native_objective]}, and seq2seq needs an encoder-decoder. "
            "Try model=google-t5/t5-small."
        )
    return load_language_model(directory)


def save_model_and_tokenizer(model: Any, tokenizer: Any, directory: Path) -> None:
    """Save `model` and `tokenizer` to `directory`."""
    with silence_transformers():
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)


def save_with_max_length(model: Any, tokenizer_directory: Path, max_length: int, directory: Path) -> None:
    """Save `model` and the tokenizer in `tokenizer_directory` to `directory`.

    The tokenizer's limit is set to `max_length`, so that plain transformers truncates as training did.
    """
    tokenizer = load_tokenizer(tokenizer_directory)  # a used tokenizer saves its last call's options
    tokenizer.model_max_length = max_length
    save_model_and_tokenizer(model, tokenizer, directory)
