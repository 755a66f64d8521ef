<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="detcheck" tests="1" failures="0" errors="0" time="3.739">
  <testsuite name="batch-size" tests="1" failures="0" errors="0" skipped="0" time="3.739" timestamp="2026-12-31T09:55:20Z">
    <testcase classname="detcheck.batch-size" name="verdict" time="3.739">
      <system-out>diverged: batch=4 changes the logits by rounding, first at layers.0.q
  batch-size: builtin:tiny-llama, bf16, tuned numerics, on cpu (AMD EPYC, avx2)

  run       logits    tokens
  baseline  64b14509  4fde89d6  baseline   48 steps
  batch=4   7db2118c  ddf371c0  diverged   up to 4 sequences in a step
  batch=16  51f5d448  a4f164b6  diverged   up to 16 sequences in a step

batch=4 against baseline; the same in batch=16
  class       reordering: only rounding; the runs have 46% and 96% of the error that rounding can cause
              that limit is 1.55% and 0.391% of the row&#39;s typical size (RMS)
              the runs agree with matmul and attention pinned, and a rerun in fp32 shows no bug either
  cause       the matmul went from 2 K-splits added in bf16 to one pass when the step grew from 22 rows to 89
  first at    layers.0.q, position 0 (in the prompt): matmul on rank 0, from equal inputs
  baseline    K=128 in 2 splits of 64, added in bf16 (22 rows in the step)
  batch=4     K=128 in one pass (89 rows in the step)
  elements    55 of 128 differ, by at most 0.0156 in a row whose RMS is 1.52
              element 3 is 0.484375 (0x3ef8) against 0.482421875 (0x3ef7), 1 ulp apart
  growth      the hidden state&#39;s relative error is 0.0072, 0.012, 0.015, 0.02 after layers 0, 1, 2, 3
  tokens      first differ at output token 3: &#34;u&#34; becomes &#34;i&#34;; it had led the runner-up by 0.0625
              when both runs are fed the same text, 2 of 48 choices differ
  next cause  layers.1.attn: the attention went from 4 splits of 16 keys to one pass when the step grew from 1 row to 22
  fix         --set &#39;engine.pin=[matmul,attention]&#39;, confirmed by a run whose steps took 0.095 s instead of 0.088 s
              it also works on 2 other prompts, of which 2 differ without it
  threshold   absent at batch=1, present at batch=2
  repro       repro.yaml, beside the report: 1 prompt, 1 token
              op.safetensors has the op&#39;s inputs and outputs

control  baseline, run again in a fresh process, gave the same output
audit    2008512 elements of 3 runs checked against fp64 (all of them); none is outside its bound
expect   met: the scenario expects this divergence
</system-out>
    </testcase>
  </testsuite>
</testsuites>
