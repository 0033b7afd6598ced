"""The authors' binary graph, which training never changes: picked once, and factored if it can."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.reference.graph import FactoredGraph


def _pick(rows: Tensor, columns: Tensor, k: int) -> Tensor:
    # Their checkpoints are full of ties, so only `torch.topk` on this very array gives their graph.
    scores = rows * columns
    scores.diagonal(dim1=1, dim2=2).fill_(-math.inf)
    picked = scores.flatten(1).topk(k).indices
    return torch.zeros_like(scores).flatten(1).scatter_(1, picked, 1).view_as(scores)


def _factor(adj: Tensor) -> FactoredGraph | None:
    """The fullest rows whole, and the rest by columns; None unless that is much thinner."""
    nodes = adj.shape[1]
    order = adj.sum(2, dtype=torch.float32).argsort(dim=1, descending=True)
    place = order.argsort(1)
    # A column is needed until the last row that reaches it is among those taken whole.
    needed_until = ((adj != 0) * (place[:, :, None].int() + 1)).amax(1)
    taken = torch.arange(nodes, device=adj.device)
    widths = taken + (needed_until[:, :, None] > taken).sum(1)
    least, whole = widths.min(1)
    width = -(-max(1, int(least.max())) // 16) * 16
    if 2 * width >= nodes:
        return None
    eye = torch.eye(nodes, dtype=adj.dtype, device=adj.device)
    factors = []
    for edges, rows, until, count in zip(adj, order, needed_until, whole.tolist(), strict=True):
        rows, columns = rows[:count], until > count
        p = torch.cat([eye[:, rows], edges.index_fill(0, rows, 0)[:, columns]], 1)
        q = torch.cat([edges[rows].T, eye[:, columns]], 1)
        factors.append(F.pad(torch.stack([p, q]), (0, width - p.shape[1])))
    return FactoredGraph(*torch.stack(factors, 1))


class _Picked(NamedTuple):
    source: Tensor
    k: int
    graph: Tensor | FactoredGraph


class multi_shallow_embedding(nn.Module):
    """Ones at the `k_neighs` largest off-diagonal products of each slot's two embeddings.

    The embeddings get no gradient. They say so, or DistributedDataParallel would wait for one.
    """

    def __init__(self, num_nodes: int, k_neighs: int, num_graphs: int) -> None:
        super().__init__()
        if not 0 <= k_neighs <= num_nodes**2:
            raise InputError(f"k_neighs is {k_neighs}, but must be 0 to {num_nodes**2}.")
        self.num_nodes, self.k, self.num_graphs = num_nodes, k_neighs, num_graphs
        self.emb_s = nn.Parameter(torch.empty(num_graphs, num_nodes, 1), requires_grad=False)
        self.emb_t = nn.Parameter(torch.empty(num_graphs, 1, num_nodes), requires_grad=False)
        self._picked: _Picked | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the embeddings, which the authors' program leaves as whatever was in memory."""
        nn.init.xavier_uniform_(self.emb_s)
        nn.init.xavier_uniform_(self.emb_t)
        self.refresh()

    def forward(self, device: torch.device | str) -> Tensor:
        """The adjacency, (slots, nodes, nodes), on `device`."""
        return _pick(self.emb_s.detach().to(device), self.emb_t.detach().to(device), self.k)

    def graph(self) -> Tensor | FactoredGraph:
        """The adjacency or its factors, picked again only if the embeddings have changed."""
        compiling = torch.compiler.is_compiling()
        if compiling or (self.emb_s.is_cuda and torch.cuda.is_current_stream_capturing()):
            # Factoring reads values back, which a recorded step cannot do. It can only check.
            assert self._picked is not None
            torch._assert_async(
                (self._source() == self._picked.source).all(),
                "The graph's embeddings were altered in place: call model.g_constr.refresh().",
            )
        else:
            self.refresh()
        assert self._picked is not None
        return self._picked.graph

    def refresh(self) -> None:
        """Pick the graph again if the embeddings have changed. Eager calls do it by themselves."""
        if self.emb_s.is_meta:
            return
        with torch.inference_mode(False), torch.no_grad():
            source, old = self._source(), self._picked
            alike = old and (old.source.device, old.source.dtype) == (source.device, source.dtype)
            if old and alike and old.k == self.k and torch.equal(old.source, source):
                return
            adj = self.forward(source.device)
            self._picked = _Picked(source, self.k, _factor(adj) or adj)

    def _source(self) -> Tensor:
        # Numbers for NaN, which uninitialised checkpoints hold, so that they equal themselves.
        return torch.cat([self.emb_s, self.emb_t.mT]).detach().nan_to_num(-math.pi)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.refresh()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()
