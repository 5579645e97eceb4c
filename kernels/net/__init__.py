"""The monotone net's kernels.

With A the units' centred raw rows, the whole chain of blocks is z = α x + b + Aᵀ c, where

    q = before ⊙ (A x) + Σ_j linear_mix_j + d · mix      what each unit sees of its block's input
    t = scale ⊙ (q + bias + sp(t) · linkᵀ)
    d = scale ⊙ σ(t) ⊙ (ω + d · link)
    c = after ⊙ d

`link` reaches one layer down and `mix` only later blocks. Both are nilpotent, so each line is
solved exactly by repeating it over all R units at once.
"""
