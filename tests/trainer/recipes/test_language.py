"""The language-model recipe, against transformers' own Trainer."""

import contextlib

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.corpora import as_lines, write_corpus
from tests.support.groups import fit_on
from tests.support.language_models import TEMPLATE, write_language_model
from tests.support.recipe_files import batch_of
from tests.support.runs import assert_same_bits
from trainer.config.reading.reader import read_config
from trainer.errors import ConfigError
from trainer.offline.restoring import export_pretrained
from trainer.recipes.language.task import LanguageModel
from trainer.run.catalog import Catalog

TALK = [
    {"role": role, "content": text}
    for role, text in [
        ("system", "Be brief"),
        ("user", "Hi"),
        ("assistant", "Hé"),
        ("user", "Hé"),
        ("assistant", "No"),
    ]
]
MARKED = TEMPLATE.replace(
    "{{ one.content }}</s>",
    "{% if one.role == 'assistant' %}{% generation %}{{ one.content }}</s>{% endgeneration %}"
    "{% else %}{{ one.content }}</s>{% endif %}{{ '' }}",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_language_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def text(tmp_path):
    return str(write_corpus(tmp_path / "text", [300], words=3))


def write_chats(folder, rows):
    (folder / "chats.jsonl").write_bytes(as_lines(rows))
    return str(folder / "chats.jsonl")


def recipe_run(make_run, args, **changes):
    run = make_run(**changes)
    run.spec |= {"task": "language-model", "args": args}
    run.change()
    return run


class Watched(LanguageModel):
    """Keeps the weights that it began with, and the samples of each step."""

    def loss(self, batch, source):
        if not self.seen:
            self.first.update({name: value.clone() for name, value in self.model.state_dict().items()})
        self.seen.setdefault(self.context.step, {})[batch["input_ids"].numpy().tobytes()] = batch
        return super().loss(batch, source)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (None, {}),
        (None, {"lora": 4, "chat": True, "activation_checkpointing": True}),
        pytest.param("HuggingFaceTB/SmolLM2-135M", {}, marks=pytest.mark.long),
        pytest.param("HuggingFaceTB/SmolLM2-135M", {"lora": 8}, marks=pytest.mark.long),
    ],
    ids=["whole", "lora", "SmolLM2", "SmolLM2-lora"],
)
def test_losses_match_the_hugging_face_trainers_and_the_export_its_logits(
    make_run, model, text, tmp_path, name, options
):
    if options.get("chat"):
        answers = ([TALK[1], TALK[2] | {"content": f"{n} " * (1 + n % 4)}] for n in range(80))
        text = write_chats(tmp_path, [{"messages": one} for one in answers])
    rate = 1e-4 if name else 1e-2
    args = {
        "model": name or model,
        "train": "sample:python-reference" if name else text,
        "length": 40,
        **options,
    }
    optimizer = {"lr": rate, "weight_decay": 0.1}
    train = {
        "batch_size": 4,
        "bitwise": False,
        "optimizer": optimizer,
        "schedule": {"name": "constant", "warmup": None},
    }
    run = recipe_run(make_run, args, steps=20, train=train, logging={"every": "1 step"})
    watched = type("Watched", (Watched,), {"seen": {}, "first": {}})
    run.fit_task(watched, **args)

    theirs = AutoModelForCausalLM.from_pretrained(args["model"], dtype=torch.float32)
    if rank := options.get("lora"):
        adapter = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        theirs = get_peft_model(theirs, adapter)
    theirs.load_state_dict(watched.first)
    batches = [batch for step in watched.seen.values() for batch in step.values()]
    assert len(batches) == 40

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return SequentialSampler(batches)

    settings = transformers.TrainingArguments(
        tmp_path / "theirs",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=20,
        learning_rate=rate,
        weight_decay=0.1,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        remove_unused_columns=False,
    )
    (
        trainer := InOrder(theirs, settings, data_collator=lambda one: dict(one[0]), train_dataset=batches)
    ).train()
    expected = torch.tensor([row["loss"] for row in trainer.state.log_history if "loss" in row])
    losses = torch.tensor([row["terms"]["loss"] for row in run.history()])
    print(f"The largest difference in a loss: {(losses - expected).abs().max():.1e}")
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-4)
    assert len(losses) == 20

    catalog, folder = Catalog(run.folder.storage), tmp_path / "exported"
    export_pretrained(read_config(run.path), catalog, catalog.select("last"), folder, "model")
    loaded = (AutoPeftModelForCausalLM if "lora" in options else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32
    )
    ours = LanguageModel(**args).model.eval()
    ours.load_state_dict(run.state()["model"])
    prompt = AutoTokenizer.from_pretrained(folder)("A class is", return_tensors="pt")["input_ids"]
    with torch.no_grad():
        assert_same_bits(loaded(prompt).logits, ours(prompt).logits)
        torch.testing.assert_close(loaded(prompt).logits, theirs.eval()(prompt).logits, rtol=0, atol=2e-3)
        ours.load_state_dict(watched.first)
        assert (loaded(prompt).logits - ours(prompt).logits).abs().max() > 0.05


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["plain", "marked"])
def test_only_the_assistants_turns_have_a_loss(model, tmp_path, template):
    (path := tmp_path / "template.jinja").write_text(template)
    share_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hé"}]
    chats = write_chats(tmp_path, [{"messages": TALK}, {"messages": share_gpt}])
    task = LanguageModel(model, chats, chat=True, chat_template=path, length=200)
    batch = batch_of(task.train_data["default"])
    assert [task.tokenizer.decode(row[row >= 0]) for row in batch["labels"]] == ["Hé</s>No</s>", "Hé</s>"]
    whole = task.tokenizer.apply_chat_template(TALK, tokenize=False)
    assert task.tokenizer.decode(batch["input_ids"][0]) == whole and task.count(batch, "default") == 11


@pytest.mark.parametrize(
    ("turn", "ending", "learnt"),
    [
        ("{{ one.content }}<end>", "{% else %}</s>", "Hé<end>No<end>\n</s>"),
        (
            "{% if loop.last and one.role == 'assistant' %}<think>{% endif %}{{ one.content }}</s>",
            "",
            "Hé</s><think>No</s>",
        ),
        ("{{ one.content }}{{ strftime_now('%y') }}</s>", "", "Hé25</s>No25</s>"),
        ("{{ one.content }}{% if loop.last and one.role == 'assistant' %}!</s>{% endif %}", "", None),
    ],
    ids=["as Phi-3", "as Qwen3", "with a date", "unclear"],
)
def test_a_template_that_writes_the_last_turn_otherwise_never_teaches_the_users(
    model, tmp_path, turn, ending, learnt
):
    template = TEMPLATE.replace("<assistant>", f"<assistant>{ending}").replace("{{ one.content }}</s>", turn)
    (path := tmp_path / "template.jinja").write_text(template)
    task = LanguageModel(
        model, write_chats(tmp_path, [{"messages": TALK}]), chat=True, chat_template=path, length=200
    )
    with contextlib.nullcontext() if learnt else pytest.raises(ConfigError, match="cannot be told"):
        _, labels = task.train_data["default"].dataset[0]
        assert task.tokenizer.decode(labels[labels >= 0]) == learnt


def test_conversations_with_nothing_to_learn_are_refused_and_so_is_a_resume_that_writes_them_otherwise(
    make_run, model, tmp_path
):
    args = {"model": model, "train": write_chats(tmp_path, [{"messages": TALK}] * 20), "chat": True}
    with pytest.raises(ConfigError, match=r"No conversation has an answer within args\.length \(9\)"):
        make_run(steps=2).fit_task(LanguageModel, **args, length=9)
    (run := make_run(steps=2)).fit_task(LanguageModel, **args, length=50)
    run.change(train={"duration": "3 steps"})
    with pytest.raises(ConfigError, match="the content of train_data"):
        run.fit_task(LanguageModel, **args, length=60)


def test_separate_documents_have_the_loss_that_each_has_alone(model, text):
    task = LanguageModel(model, text, length=64, separate_documents=True)
    source = task.train_data["default"]
    batch = source.collate([source.dataset[0], source.dataset[1]])
    ends = [(row == 256).nonzero()[:, 0] + 1 for row in batch["input_ids"]]
    pieces = [
        one for row, cuts in zip(batch["input_ids"], ends, strict=True) for one in row.tensor_split(cuts)
    ]
    pieces = [one[None] for one in pieces if len(one) > 1]
    alone = sum(task.model(one, labels=one).loss * (one.numel() - 1) for one in pieces)
    assert len(pieces) > 4 and task.count(batch, "default") == sum(one.numel() - 1 for one in pieces)
    torch.testing.assert_close(
        task.loss(batch, "default") * task.count(batch, "default"), alone, rtol=1e-6, atol=0
    )


@pytest.mark.long
def test_pretraining_with_dropout_gives_the_same_bits_on_any_workers_with_or_without_checkpointing(
    make_run, model, text
):
    args = {"model": model, "train": text, "val": 0.1, "length": 32, "pretrained": False}
    args |= {"config": {"num_hidden_layers": 3, "attention_dropout": 0.1}}
    calm = recipe_run(make_run, args, steps=6)
    other = recipe_run(make_run, args | {"activation_checkpointing": True}, steps=6)
    scores = calm.fit_task(LanguageModel, **args).progress.validation
    assert scores["perplexity"] == pytest.approx(torch.e ** scores["loss"]) and scores["perplexity"] < 257
    assert fit_on(2, LanguageModel, other.spec) == [0, 0]
    assert_same_bits(other.state(), calm.state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 257}, "has only 256 positions"),
        ({"config": {"layers": 1}}, "LlamaConfig has no layers"),
        ({"lora": 2, "pretrained": False}, "would freeze random weights"),
        ({"lora": {"rank": 2}}, "LoraConfig has no rank"),
        ({"lora": 2, "config": {"num_hidden_layers": 1}}, "without num_hidden_layers"),
        ({"mixture": {"other": 1}}, "a weight for each name"),
        ({"chat": True}, "'messages' must be a list of messages, in a record that has id, text"),
        (
            {"config": {"vocab_size": 200, "bos_token_id": 0, "eos_token_id": 0}, "pretrained": False},
            "but the model knows 200",
        ),
        ({"model": "/no/such/folder"}, "cannot be loaded"),
    ],
)
def test_a_mistake_is_named(model, text, options, message):
    with pytest.raises(ConfigError, match=message):
        batch_of(
            LanguageModel(**{"model": model, "train": text, "length": 16} | options).train_data["default"]
        )


def test_a_model_that_sees_later_tokens_is_refused(text, tmp_path):
    with pytest.raises(ConfigError, match="bert sees later tokens"):
        LanguageModel(write_language_model(tmp_path / "bert", "bert"), text, length=16)


@pytest.mark.long
def test_any_task_with_save_pretrained_exports_a_folder_and_a_folder_never_becomes_a_file(make_run, model):
    run = make_run(steps=2, task="probe.py:Own")
    run.append_to_task(f"""
        class Own(Task):
            def __init__(self, notes):
                from transformers import AutoModel
                self.model, self.train_data = AutoModel.from_pretrained({model!r}), torch.eye(9).long()

            def loss(self, batch, source):
                return self.model(batch).last_hidden_state.mean()
    """)
    run.submit()
    run.launcher("export", "--format", "huggingface", "-o", run.root / "new" / "folder")
    loaded = transformers.AutoModel.from_pretrained(run.root / "new" / "folder")
    assert_same_bits(dict(loaded.state_dict()), run.state()["model"])
    run.launcher("export", "-o", f"{run.root}/plain/")
    assert (run.root / "plain" / "model.safetensors").is_file()
