"""A frozen model with its trainable parameters: LoRA, the embeddings of new tokens, and any score head."""

from copy import copy
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import linear

from prmbook.config.section_settings import TrainingSettings
from prmbook.contract import PROBE_PROBLEM, PROBE_STEPS, Contract
from prmbook.engine.adapters import PEFT_PREFIX, TOKEN_ROWS_SUFFIX, PeftAdapter
from prmbook.engine.attention import pad_indices, supports_flash_attention
from prmbook.engine.checkpoint import Checkpoint, Tensors
from prmbook.engine.devices import get_compute_dtype, select_device
from prmbook.engine.fake_quantization import round_to_nf4
from prmbook.engine.parity_check import PROBE_POSITIONS, add_probe, check_prefix_tree
from prmbook.engine.prefix_tree import PrefixTree
from prmbook.engine.pretrained import check_model
from prmbook.model import load_network
from prmbook.training.tree_attention import IMPLEMENTATION, prepare_kernels
from prmbook.utils.model_registry import locate_base_model, locate_model
from prmbook.utils.tokenizer import Tokenizer

PADDING_MULTIPLE = 32  # micro-batches are padded to a multiple of this many tokens, so that matrix kernels are reused
PASS_TOKENS = {"cpu": 384, "cuda": 2048, "mps": 1024}
GRADIENT_CHECKPOINTING_PARAMETERS = 5e8  # a larger model recomputes its activations, to fit a small GPU


def _load_frozen_network(settings: TrainingSettings, device: torch.device, heads: tuple[str, ...]) -> Any:
    """Load the base model. On a CPU, NF4 weights stay dequantized, as the backward pass would keep them anyway."""
    precision = settings.precision
    if device.type == "cpu":
        precision = "fp32" if get_compute_dtype(precision, device) == torch.float32 else "bf16"
    network, _ = load_network(locate_base_model(settings), precision, device, not heads, {name: {} for name in heads})
    if device.type == "cpu" and settings.precision == "nf4":
        round_to_nf4(network)
    return network


class TrainableModel:
    """A grader to train or, with no `contract`, a policy. It starts from the adapter of `settings`, if any."""

    def __init__(
        self, settings: TrainingSettings, tokenizer: Tokenizer, contract: Contract | None, seed: int = 0
    ) -> None:
        self.logit_scale = check_model(settings, needs_prefix_tree=True).logit_scale
        torch.manual_seed(seed)
        self.settings, self.tokenizer, self.contract = settings, tokenizer, contract
        self.device = select_device(settings.device)
        self.dtype = get_compute_dtype(settings.precision, self.device)
        head_names = contract.head if contract else ()
        self.network = _load_frozen_network(settings, self.device, head_names)
        self.base_model = self.network.base_model
        self.is_fused = supports_flash_attention(self.base_model)
        self.pass_tokens = settings.pass_tokens or PASS_TOKENS[self.device.type]
        adapter_directory = next(iter(locate_model(settings).adapters), None)
        adapter = PeftAdapter(adapter_directory) if adapter_directory else None
        self._add_lora(adapter)
        self._add_token_rows(adapter)
        self.head = {name: self._build_head_layer(name, adapter) for name in head_names}
        with self._autocast():
            check_prefix_tree(self.base_model, tokenizer, self._compute_probe_states)
        if self.network.num_parameters() > GRADIENT_CHECKPOINTING_PARAMETERS:
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
            self.network.train()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _compute_probe_states(self, sequences: list[list[int]]) -> Tensor:
        hidden = self.compute_hidden_states(add_probe(PrefixTree(), sequences))
        return hidden.unflatten(0, (len(sequences), len(PROBE_POSITIONS)))

    def _add_lora(self, adapter: PeftAdapter | None) -> None:
        # PEFT matches a name such as `gate_proj` to the experts' weights, so an MoE model adapts only attention.
        layer_names, has_experts = set(), any(weight.dim() == 3 for weight in self.base_model.layers.parameters())
        for name, module in self.base_model.layers.named_modules():
            if isinstance(module, torch.nn.Linear) and (not has_experts or ".self_attn." in name):
                layer_names.add(name.rpartition(".")[2])
        rank = self.settings.rank
        self.lora_config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=sorted(layer_names))
        if adapter:
            self.lora_config = copy(adapter.config)
            self.lora_config.inference_mode, self.lora_config.modules_to_save = False, None
            self.lora_config.lora_dropout = 0.0
        self.peft_model = torch.nn.Module()  # adds the `model.` prefix of a full model to the layer names
        self.peft_model.add_module("model", self.base_model)
        peft.inject_adapter_in_model(self.lora_config, self.peft_model)
        for module in self.peft_model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.cast_input_dtype_enabled = False  # autocast casts without a float32 copy of each input
        for parameter in self.peft_model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        if adapter:
            adapter.load_lora_weights(self.peft_model, head_names=self.contract.head if self.contract else ())

    def _add_token_rows(self, adapter: PeftAdapter | None) -> None:
        """Initialize each new token's embedding, and its `lm_head` row if untied, from a similar word's."""
        self.embedding_tables = {"model.embed_tokens": self.base_model.get_input_embeddings().weight}
        self.output_bias = self.network.lm_head.bias if self.network is not self.base_model else None
        if self.network is not self.base_model and not getattr(self.network.config, "tie_word_embeddings", False):
            self.embedding_tables["lm_head"] = self.network.lm_head.weight
        self._output_table_name = list(self.embedding_tables)[-1]
        source_ids = dict(self.tokenizer.added_token_ids)
        for ids, _ in adapter.token_rows.values() if adapter else ():
            source_ids |= {token: 0 for token in ids if self._is_token_used(token)}
        self.new_ids = sorted(source_ids)
        self.token_rows = {}
        for name, table in self.embedding_tables.items():
            rows = table[[source_ids[token] for token in self.new_ids]].float()
            if adapter and name in adapter.token_rows:
                for token, trained_row in zip(*adapter.token_rows[name], strict=True):
                    if token in source_ids:
                        rows[self.new_ids.index(token)] = trained_row
            self.token_rows[name] = torch.nn.Parameter(rows)

    def _is_token_used(self, token: int) -> bool:
        """Return False for a token that the initial adapter added for another contract."""
        if token < len(self.embedding_tables["model.embed_tokens"]):
            return True
        if not self.contract:
            return False
        return token in (*self.contract.verdict_ids, *self.contract.build_prompts(PROBE_PROBLEM, PROBE_STEPS)[0].ids)

    def _build_head_layer(self, name: str, adapter: PeftAdapter | None) -> Tensors:
        """Return the head layer `name` of the initial adapter, else of the checkpoint, else a new one."""
        assert self.contract
        layer = adapter.read_linear(name) if adapter else None
        layer = layer or Checkpoint(locate_base_model(self.settings).directory).read_linear(name)
        if not layer:
            hidden_size = self.base_model.config.hidden_size
            is_last = name == self.contract.head[-1]
            layer = torch.nn.Linear(
                hidden_size, self.contract.head_output_count if is_last else hidden_size
            ).state_dict()
            layer["weight"] *= 0 if is_last else 1  # so that every initial score is 0.5
        return {part: torch.nn.Parameter(tensor.float().to(self.device)) for part, tensor in layer.items()}

    @property
    def weights(self) -> dict[str, Tensor]:
        """The trainable parameters, under their names in a PEFT checkpoint."""
        weights: dict[str, Tensor] = {}
        for name, parameter in self.peft_model.named_parameters():
            if parameter.requires_grad:
                weights[name.replace(".default.", ".")] = parameter
        for name, rows in self.token_rows.items() if self.new_ids else ():
            weights[f"{name}{TOKEN_ROWS_SUFFIX}"] = rows
        for name, layer in self.head.items():
            weights |= {f"{name}.{part}": tensor for part, tensor in layer.items()}
        return weights

    def _look_up_rows(self, name: str, ids: Tensor) -> Tensor:
        table = self.embedding_tables[name]
        rows = table[ids.clamp(max=len(table) - 1)].float()
        for token, row in zip(self.new_ids, self.token_rows[name], strict=True):
            rows = torch.where(ids[:, None] == token, row, rows)
        return rows

    def compute_hidden_states(self, tree: PrefixTree) -> Tensor:
        """Return the last hidden state at each scored position of `tree`, from one forward pass."""
        ids = torch.from_numpy(pad_indices(tree.tokens, PADDING_MULTIPLE)).to(self.device)
        positions = torch.from_numpy(pad_indices(tree.positions, PADDING_MULTIPLE)).to(self.device)
        get_kernel = prepare_kernels(tree, len(ids), self.device, self.dtype, self.is_fused)
        # This stays set, since gradient checkpointing runs the layers again in the backward pass.
        self.base_model.config._attn_implementation = IMPLEMENTATION
        scale = getattr(self.base_model.get_input_embeddings(), "embed_scale", 1)  # Gemma's
        with self._autocast():
            embeddings = (self._look_up_rows("model.embed_tokens", ids) * scale).to(self.dtype)[None]
            output = self.base_model(
                inputs_embeds=embeddings, position_ids=positions[None], use_cache=False, get_kernel=get_kernel
            )
        return output.last_hidden_state[0, tree.output_rows]

    def compute_margins(self, hidden: Tensor) -> Tensor:
        """Return the logit of `good` minus that of `bad` for each row of `hidden`, as inference computes it."""
        assert self.contract
        if not self.head:
            verdict_ids = torch.tensor(self.contract.verdict_ids, device=self.device)
            good, bad = self._look_up_rows(self._output_table_name, verdict_ids)
            good_bias, bad_bias = self._get_output_bias(max(self.contract.verdict_ids) + 1)[verdict_ids]
            return (hidden.float() @ (good - bad) + (good_bias - bad_bias)) * self.logit_scale
        first_layer, *later_layers = self.head.values()
        logits = linear(hidden.float(), **first_layer)
        for layer in later_layers:
            logits = linear(logits.relu(), **layer)
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

    def compute_token_logits(self, hidden: Tensor) -> Tensor:
        table = self.embedding_tables[self._output_table_name]
        logits = (hidden.to(table.dtype) @ table.T).float()
        if self.new_ids:
            logits = torch.nn.functional.pad(logits, (0, max(self.new_ids[-1] + 1 - len(table), 0)))
            logits[:, self.new_ids] = hidden.float() @ self.token_rows[self._output_table_name].T
        if self.output_bias is not None:
            logits = logits + self._get_output_bias(logits.shape[1])
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def _get_output_bias(self, token_count: int) -> Tensor:
        """Return the bias of `lm_head` for the first `token_count` tokens: 0 for new tokens, or if it has none."""
        if self.output_bias is None:
            return torch.zeros(token_count, device=self.device)
        return torch.nn.functional.pad(self.output_bias.float(), (0, token_count - len(self.output_bias)))

    def save(self, directory: Path) -> None:
        """Write a PEFT adapter to `directory`, in bfloat16 unless the precision is fp32."""
        config = copy(self.lora_config)
        config.base_model_name_or_path, config.revision = self.settings.base_name, self.settings.revision
        config.task_type = "TOKEN_CLS" if list(self.head) == ["score"] else None if self.head else "CAUSAL_LM"
        config.modules_to_save, config.inference_mode = list(self.head) or None, True
        if isinstance(config.target_modules, set):
            config.target_modules = sorted(config.target_modules)
        if self.new_ids:
            config.trainable_token_indices = {name.rpartition(".")[2]: self.new_ids for name in self.token_rows}
            self.tokenizer.save(directory)
        config.save_pretrained(str(directory))
        dtype = torch.float32 if self.settings.precision == "fp32" else torch.bfloat16
        tensors = {PEFT_PREFIX + name: weight.detach().to("cpu", dtype) for name, weight in self.weights.items()}
        save_file(tensors, directory / "adapter_model.safetensors", {"format": "pt"})
