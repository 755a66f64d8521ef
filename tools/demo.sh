#!/bin/sh
# Usage: demo.sh DETCHECK
set -eu

detcheck=$1

# Prints the verdict and the lines that explain it. The report has the rest.
show() {
    printf '\n$ %s %s\n' "$detcheck" "$*" | sed "s/[^ ]*\[.*\]/'&'/"
    output=$("$detcheck" "$@") || { echo "$output" && exit 1; }
    echo "$output" | sed -nE '1p; /^  (class|cause|first at|fix) /p; s/^report +/  ... the rest is in /p'
}

cat <<'END'

The demo uses tiny models with random weights, so it needs no download and no GPU.

1. The same prompt runs alone, and then in a batch with other requests. As in production engines,
   the kernels depend on the batch size. Does the answer change, and why?
END
show run scenarios/batch-size.yaml --out reports/demo

cat <<'END'

2. It does, but only because sums were added in a different order. Now apply the suggested fix,
   which keeps matmul and attention to one order:
END
show run scenarios/batch-size.yaml --out reports/demo-fixed \
    --set 'engine.pin=[matmul,attention]' --set expect=identical

cat <<'END'

3. A bug looks the same from outside. Here one is planted: the router of a mixture of experts reads
   past the end of a row, so five equal requests get different answers.
END
show run scenarios/moe-repeat.yaml --out reports/demo-bug

cat <<END

Open $PWD/reports/demo/report.html for the full story of the first check.
To check your own server or model, see README.md.
END
