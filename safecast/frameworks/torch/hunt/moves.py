"""The templates that random graphs are made of, one to a line."""

from __future__ import annotations


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


POINTWISE = _lines("""
    {x}.{abs|neg|sign|sgn|floor|ceil|round|trunc|frac|square|reciprocal|relu|logical_not}()
    {x}.{exp|expm1|exp2|log|log1p|log2|log10|sqrt|rsqrt|sigmoid|erf|erfc|erfinv|logit|sinc}()
    {x}.{sin|cos|tan|asin|acos|atan|sinh|cosh|tanh|asinh|acosh|atanh|lgamma|digamma|i0|angle}()
    {x}.{isnan|isinf|isfinite|signbit|bitwise_not|nan_to_num|conj_physical|deg2rad}()
    F.{gelu|silu|mish|elu|selu|celu|softplus|softsign|logsigmoid|leaky_relu|relu6}({x})
    F.{hardtanh|hardswish|hardsigmoid|hardshrink|softshrink|tanhshrink}({x})
    torch.special.{erfcx|i0e|i1|i1e|ndtr|log_ndtr|entr|expit}({x})
    {x} {+|+|-|*|*|/} {y}
    {x} {+|-|*|*|/|//|%|**} {c}
    {c} {-|/|*|**|%} {x}
    {x} {//|%|**|&|^|<<|>>} {y}
    {x} {<|<=|>|>=|==|!=} {{y}|{c}}
    torch.{add|sub}({x}, {y}, alpha={c})
    torch.{maximum|minimum|fmax|fmin|atan2|hypot|copysign|fmod|logaddexp|xlogy|gcd}({x}, {y})
    torch.{logical_and|logical_or|logical_xor|bitwise_or|heaviside|ldexp|isclose}({x}, {y})
    torch.div({x}, {{y}|{c}}, rounding_mode='{floor|trunc}')
    {x}.clamp({{c}|-1|None}, {{c}|100|None})
    {x}.{clamp|lerp|addcmul|addcdiv}({y}, {y})
    {x}.lerp({y}, {0.0|0.3|0.5|1.0})
    {x}.round(decimals={-1|1|2})
    F.threshold({x}, {c}, {c})
""")
_MIXING = _lines("""
    {x}.to({t})
    {x}.to({t}).to({t})
    {x}.view({int32|int16|uint8|int64})
    torch.where({x} > {c}, {{x}|{y}|{c}}, {{y}|{c}})
    {x}.masked_fill({y} > 0, {{c}|-inf})
    {x} {+|*|-|/} torch.{ones_like|zeros_like}({x})
    {x} {+|*} torch.full(({S},), {c}, dtype={t}){||.cumsum({a})}
    {x} {+|*|<} (torch.arange({S[-1]}, dtype={t}) {*|+|//|%} {c})
    torch.linspace({0|-2.5|3}, {1|0.5|7.0|100}, {S[-1]}, dtype={t}) + {x}
    {x}.{clone|contiguous|detach}()
    torch._foreach_{add|mul|sub|maximum|div}([{x}, {y}], [{y}, {y}])[0]
    F.dropout({x}, {0.0, True|0.5, False})
""")
_MOVING = _lines("""
    {x}.transpose({a}, {b})
    {x}.transpose({a}, {b}) * 2
    {x}.{flip({a})|roll({k}, {a})|roll({k})|movedim({a}, {b})|rot90(1, [{a}, {b}])}
    {x}[{:}{={k}-1}:]
    {x}[{:}:{k}]
    {x}[{:}{|1}::{2|3}]
    {x}[{:}{={k}-1}]
    {x}.{flatten()|flatten(1)|flatten(0, 1)|unsqueeze({a})|squeeze()}
    {x}.unflatten({a}, [{2|3|4}, -1])
    {x}.unsqueeze({a}).expand({=S[:a] + [3] + S[a:]})
    {x}.repeat({=[1] * a + [2] + [1] * (len(S) - a - 1)})
    {x}.repeat_interleave({2|3}, {a})
    {x}.{tril|triu|diagonal|diag_embed}({-1|0|1})
    {x}.unfold({a}, {2|3|{k}}, {1|2|4})
    {x}.contiguous(memory_format=channels_last)
    torch.{cat|stack}([{x}, {{x}|{y}|{new {S}}}], {a})
    torch.cat({x}.split({k}, {a}), {{a}|{a}|{b}})
    torch.cat([{x}, {new {K}}], {a}).split([{n}, {k}], {a})[{0|1}]
    u = {x}.chunk(2, {a}); u[0] {+|*} u[1]
    F.pad({x}, [{-1|0|1|3}, {0|1|2|26}{|, 1, 0|, 0, 9}], value={c})
    F.pad({x}, [{0|1|2}, 1{|, 1, 0}], mode='{reflect|replicate|circular}')
    F.pixel_{shuffle|unshuffle}({x}, 2)
""")
_INDEXING = _lines("""
    {x}[{:}{i}{| - {n}| // 2}]
    {x}.{index_select({a}, {i})|gather({a}, {I})|take({i})}
    {x}.{index_add|index_copy}({a}, {i}, {new {K}})
    {x}.index_add({a}, {i} // 2, {new {K}}, alpha={1|2})
    {x}.index_fill({a}, {i}, {c})
    {x}.scatter({a}, {I}, {{x}|{c}})
    {x}.scatter_add({a}, {I} // 2, {x})
    {x}.scatter_reduce({a}, {I} // 2, {x}, '{sum|prod|amax|amin|mean}', include_self={True|False})
    {x}.slice_scatter({new {K}}, {a}, 0, {k})
    {x}.select_scatter({y}.select({a}, 0), {a}, {={k}-1})
    torch.full(({S},), {c}, dtype={t}).scatter({a}, {I}, {c})
    F.embedding({i} % {S[0]}, {x}{|, padding_idx=0})
    torch.{searchsorted({new {m}}.sort()[0], {x})|bucketize({x}, {new {m}}.sort()[0])}
""")
_WRITING = _lines("""
    {x}.{add_|mul_|sub_|copy_|clamp_min_}({y})
    {x}.{add_|mul_|fill_}({c})
    {x}.{zero_|neg_|relu_|tril_|cumsum_({a}).abs_}()
    {x}.{copy_|add_}({x}.{flip({a})|roll(1, {a})|transpose({a}, {b}).clone()})
    {x}[{:}:{k}] = {{c}|{new {K}}}
    {x}[{:}{=n - k}:] = {x}[{:}:{k}]{.clone()|.clone()| * 1| + 1}
    {x}[{:}{i}] = {{c}|{new {K}}|{x}[{:}:{k}].clone()}
    {x}[{x} > {c}] = {c}
    {x}.{index_add_|index_copy_}({a}, {i}, {new {K}})
    {x}.{scatter_|scatter_add_}({a}, {I}, {new {K}})
    {x}.masked_fill_({y} > 0, {c})
    {x}.{diagonal()|transpose({a}, {b})|unfold({a}, 2, 3)|select({a}, 0)|view(-1)}.add_(1)
    u = {x}.{clone()|slice_scatter({new {K}}, {a}, 0, {k})|flip({a})}; {x}.{zero_()|copy_(u)}; u
    torch._foreach_{add|mul|copy}_([{x}], [{{y}|{x}.flip({a})}]); {x}
""")
REDUCING = _lines("""
    {x}.{sum|sum|mean|amax|amin|any|all|prod|nansum|count_nonzero}({|{a}|{a}|{a}, True})
    {x}.{sum|mean|amax|amin|logsumexp|var|std}([{a}, {b}], keepdim={True|False})
    {x}.{argmax|argmin}({|{a}})
    {x}.{max|min}({a})[{0|1}]
    {x}.{max|min|median|norm}()
    {x}.{cumsum|cumsum|cumprod|logcumsumexp|softmax|log_softmax|logsumexp|diff}(dim={a})
    {x}.{var|std}({a}, correction={0|1})
    torch.linalg.vector_norm({x}, {0|1|2|3|inf|-inf}, {a})
    {x}.{cummax({a})|cummin({a})|topk({k}, {a})|kthvalue({k}, {a})|median({a})}[0]
    {x}.sort(dim={a}, stable=True, descending={True|False})[{0|1}]
    {x}.histc({2|5}, -4, 4)
""")
LAYERS = _lines("""
    {x} @ {new {S[-1]}, {m}}
    F.linear({x}, {new {m}, {S[-1]}}, {new {m}})
    F.{max|avg}_pool{1|2|2|3}d({x}, {2|3|6}, {1|2|3}, {0|1}, ceil_mode={True|False})
    F.max_pool2d({x}, {2|3|6}, {1|2}, {0|1}, {1|2}, return_indices=True)[1]
    F.avg_pool2d({x}, 3, {1|2}, 1, {True|False}, False{|, 2})
    F.adaptive_{avg|max}_pool2d({x}, [{1|2|3|5}, {1|2|7}])
    F.conv2d({x}, {new {m}, {S[1]}, {1, 1|3, 3|1, 3}}, None, {1|2}, {0|1}, {1|2})
    F.conv{1d|_transpose1d}({x}, {new {S[1]}, {S[1]}, {1|2|3}}, {new {S[1]}}, {1|2})
    F.conv2d({x}, {new {S[1]}, 1, 3, 3}, padding=1, groups={S[1]})
    F.interpolate({x}, scale_factor={0.5|1.2|2.0|1.0}, mode='{nearest|nearest-exact|area}')
    F.interpolate({x}, [{k}, {m}], mode='bi{linear|cubic}', align_corners={True|False})
    F.{layer_norm|rms_norm}({x}, [{S[-1]}]{|, {new {S[-1]}}})
    F.{group_norm({x}, {1|2})|instance_norm({x})|normalize({x}, dim={a})|glu({x}, {a})}
    F.{mse|l1|smooth_l1|huber|soft_margin}_loss({x}, {new {S}}, reduction='{none|mean|sum}')
    F.unfold({x}, {2|3}, padding={0|1}, stride={1|2})
    F.scaled_dot_product_attention({x}, {y}, {y}, is_causal={True|False}{|, scale={c}})
""")
_PRODUCTS = _lines("""
    {x}.{sum|prod|cumsum}({a}, dtype={t})
    {x} - {x}.{mean|amax|sum}({a}, keepdim=True)
    torch.{add|sub}({new {m}}, {x} @ {new {S[-1]}, {m}}, alpha={1|2})
    torch.addmm({new {m}}, {x}, {new {S[-1]}, {m}}, beta={0|1|2}, alpha={0|1|3})
    torch.baddbmm({new {m}}, {x}, {new {S[0]}, {S[-1]}, {m}}, beta={0|1|2}, alpha={1|3})
    u = {x} @ {y}.mT {/|*} {c}; (u{| + {new {S[-2]}, {S[-2]}}}).softmax({-1|-1|-2}) @ {y}
    F.batch_norm({x}, {new {S[1]}}.detach(), {new {S[1]}}.detach().abs(), training={True|False})
    F.cross_entropy({x}, {x}.argmin(1), label_smoothing={0.0|0.1}, ignore_index={-100|0})
    F.fold(F.unfold({x}, 3, padding=1, stride=2), [{S[-2:]}], 3, padding=1, stride=2)
""")

# Each has a decomposition or a lowering of its own, which few models meet.
_UNCOMMON = _lines("""
    F.{softplus({x}, {2|0.5|-1}, {1|20})|gelu({x}, approximate='tanh')|elu({x}, {c})}
    F.{hardshrink|softshrink|leaky_relu|celu}({x}, {0.5|2.0|0.1})
    F.{prelu({x}, {new 1})|hardtanh({x}, {-2|0}, {1|3})|softmin({x}, {a})}
    {x}.{logit(0.1)|nan_to_num(1, 2, -3)|isposinf()|isneginf()|frexp()[0]|frexp()[1]}
    torch.{logaddexp2|lcm|special.xlog1py|float_power|floor_divide|true_divide}({x}, {y})
    torch.{rsub({x}, {y}, alpha={c})|fmod({x}, {c})|copysign({x}, {c})|isin({x}, {new 3})}
    torch.{addcmul|addcdiv}({x}, {y}, {y}, value={c})
    {x}.{masked_scatter({x} > 0, {y}.expand_as({x}))|take_along_dim({I}, {a})}
    {x}.index_reduce({a}, {i} // 2, {new {K}}, '{prod|mean|amax}', include_self={True|False})
    {x}.diagonal_scatter({x}.diagonal(1, {a}, {b}) * 2, 1, {a}, {b})
    {x}.{diagonal({-1|1}, {a}, {b})|diag_embed({-1|1}, {a}, {b})|diag({-1|1})|trace()}
    {x}.slice_scatter({x}[{:}{|1}::{2|3}] + 1, {a}, {0|1}, None, {2|3})
    {x}.{tensor_split(3, {a})|chunk(3, {a})|unbind({a})|aminmax(dim={a})}[{0|-1}]
    {x}.{narrow({a}, -{k}, {k})|tile([2, 1])|roll([{k}, -1], [{a}, {b}])|flip([{a}, {b}])}
    {x}.{nanmean({a})|renorm({1|2}, {a}, 2.0)|dist({y}, {0|1|3})|diff(2, {a})|cumprod({a})}
    torch.{var_mean|std_mean}({x}, {a}, correction={0|1|2|0.5})[{0|1}]
    torch.linalg.{vector_norm({x}, {0.5|-1|4})|matrix_norm({x}, {1|inf|'fro'})}
    torch.{kron({x}, {new 2, 2})|cdist({x}, {x} + 1, {1.0|2.0})|linalg.cross({x}, {new {S}})}
    torch.addr({x}, {new {S[0]}}, {new {S[-1]}}, beta={c}, alpha={c})
    torch.addmv({new {S[0]}}, {x}, {new {S[-1]}}, beta={0|1|2}, alpha={0|1|3})
    F.{cosine_similarity({x}, {y}, {a})|pairwise_distance({x}, {y}, {1.0|2.0})}
    F.{kl_div|poisson_nll_loss|hinge_embedding_loss}({x}, {new {S}}, reduction='{none|mean}')
    F.binary_cross_entropy{_with_logits({x}|({x}.sigmoid()}, {new {S}}.detach().sigmoid())
    F.nll_loss({x}, {x}.argmax(1), {x}[0].detach().isnan() + 0.5, ignore_index={0|1})
    F.{multi_margin_loss({x}, {x}.argmin(1), {1|2})|one_hot({x}.argmax({a}), {n})}
    F.{lp_pool2d({x}, 2, 2, ceil_mode=True)|local_response_norm({x}, 3)|channel_shuffle({x}, 2)}
    F.adaptive_{avg|max}_pool{1|3}d({x}, {1|2|3|5})
    u = F.max_pool2d({x}, 2, return_indices=True); F.max_unpool2d(u[0], u[1], 2)
    F.interpolate({x}, {k}, mode='{linear|trilinear|nearest-exact|area}')
    F.grid_sample({x}, {new {S[0]}, 3, 5, 2}, '{bilinear|bicubic}', '{zeros|border|reflection}')
    F.conv_transpose2d({x}, {new {S[1]}, 2, 3, 2}, {new 2}, 2, {0|1}, {0|1})
    F.pad({x}, [{-1|2}, {-1|3}{|, 1, -1}], mode='{reflect|replicate}')
    {x} + torch.{eye({S[-1]}, dtype={t})[0]|logspace(0, {c}, {S[-1]}, {2|10}, dtype={t})}
    {x} {+|<} torch.arange({=S[-1] / 2}, 0, -0.5, dtype={float32|float64|bfloat16})
    torch.view_as_real(torch.complex({x}, {y}){.conj() * 2| + {c}|.sgn()|.sum({a})})
    torch.{add|mul|sub}({x}, {y}, out={x}{|.clone()})
    u = {x}.{split(2, {a})|unbind({a})|chunk(2, {a})}; u[{0|-1}].{zero_()|mul_(2)}; {x}
    u = {x}.unsqueeze({a}).expand({=S[:a] + [3] + S[a:]}); u.select({a}, 1).add_(1); {x}
    {x}.{view(int16)|real|imag|squeeze()|mT|flatten()[::2]|narrow({a}, 0, {k})}.mul_(2); {x}
    {x}.{t_()|squeeze_()|unsqueeze_({a})|transpose_({a}, {b})}.add_(1)
    {x}.{index_fill_({a}, {i}, {c})|fill_diagonal_({c})|masked_scatter_({x} > 0, {new {S}})}
    {x}.{lerp_({y}, 0.7)|pow_({c})|fmod_({c})|floor_divide_({c})|eq_({y})|logical_not_()}
    torch._foreach_{abs|neg|sign|sqrt|reciprocal|norm|max}([{x}, {y}])[0]
    torch._foreach_{add|mul|div|pow|clamp_min|maximum}([{x}, {y}], {c})[0]
""")

GROUPS = (POINTWISE, _MIXING, _MOVING, _INDEXING, _WRITING, REDUCING, LAYERS, _PRODUCTS, _UNCOMMON)
SHARES = (24, 13, 20, 8, 12, 14, 7, 4, 12)

FRAGMENTS = {
    "attention": """
        u = F.linear({x}, {new 48, {S[-1]}}).unflatten(-1, [3, {1|2|4}, -1]).permute(2, 0, 3, 1, 4);
        v = u[0] @ u[1].mT {/ 4.0|* 0.25};
        w = {v|v + {new {S[1]}, {S[1]}}|v.masked_fill(torch.ones_like(v).triu(1) > 0, -inf)};
        (w.softmax(-1) @ u[2]).transpose(1, 2).flatten(2)""",
    "rotary embedding": """
        u = {x}.chunk(2, -1); v = {new {S[-2:]}};
        {x} * v.cos() + torch.cat([-u[1], u[0]], -1) * v.sin()""",
    "gated perceptron": """
        u = F.{layer_norm|rms_norm}({x}, [{S[-1]}], {new {S[-1]}});
        v = F.{silu|gelu|relu}(u @ {new {S[-1]}, {m}}) * (u @ {new {S[-1]}, {m}});
        {x} + v @ {new {m}, {S[-1]}}""",
    "key cache": """
        u = {new {S}}; u[{:}{{i}|:{k}}] = {x}[{:}:{k}]; u.copy_(u.roll(-1, {a}));
        F.scaled_dot_product_attention({x}, u, u)""",
    "experts": """
        u = {x}.flatten(0, 1); v = (u @ {new {S[-1]}, 4}).softmax(-1).max(-1);
        w = torch.zeros(4, {S[-1]}, dtype=u.dtype).index_add(0, v[1], u * v[0][:, None]);
        w[v[1]]""",
    "convolution block": """
        u = F.conv2d({x}.unsqueeze(0), {new 8, {S[0]}, 3, 3}, {new 8}, {1|2}, 1);
        v = F.{group_norm(u, 2)|batch_norm(u, None, None, training=True)}.relu();
        w = v * F.adaptive_avg_pool2d(v, 1).sigmoid();
        F.{max|avg}_pool2d(w, 3, 2, 1, ceil_mode=True)""",
    "upsampling": """
        u = F.interpolate({x}.unsqueeze(0), scale_factor=2.0, mode='{nearest|bilinear}');
        F.conv2d(torch.cat([u, u.flip(-1)], 1), {new 4, {=2 * S[0]}, 1, 1})""",
    "shifted windows": """
        u = F.pad({x}, [0, 0, 0, {=-S[1] % 4}]).roll(-2, 1).unflatten(1, [-1, 4]);
        (u.transpose(1, 2).softmax(1) * 2).flatten(1, 2).roll(2, 1)[:, :{S[1]}]""",
    "loss": """
        u = {x}.flatten(0, 1); v = u.detach().roll(1, 0).argmax(-1);
        F.cross_entropy(u, v, label_smoothing={0.0|0.1}, ignore_index=0, reduction='{sum|none}')""",
    "optimiser step": """
        u = {new {S}}.detach(); v = {new {S}}.detach(); w = {x}.detach();
        u.lerp_(w, 0.1); v.abs_().mul_(0.99).addcmul_(w, w, value=0.01);
        {new {S}}.detach().addcdiv_(u, v.sqrt() + 1e-3, value=-0.1)""",
    "quantisation": """
        u = {x}.abs().amax(-1, True).clamp_min(1e-3) / 100; v = ({x} / u).round().clamp(-99, 99);
        w = v.to(int8); (w.amax({a}, True) - w).to({x}.dtype) * u""",
}
"""Of real models. Each takes a tensor of three axes."""
