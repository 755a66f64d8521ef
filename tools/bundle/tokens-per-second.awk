# Makes one table of the files engine-NAME.txt and engine-NAME-unrecorded.txt, whose lines are
# bench-engine's: "S sequences, P prompt tokens, N new: PREFILL_SECONDS DECODE_SECONDS".
# A shape with one new token counts its prompts, and any other its decoded tokens. Each shape's
# first round warms up, and the others give a median.

function median(name, shape,    n, i, j, rate, sorted) {
    n = n_rounds[name, shape] - 1
    for (i = 1; i <= n; i++) {
        rate = rates[name, shape, i + 1]
        for (j = i; j > 1 && sorted[j - 1] > rate; j--) sorted[j] = sorted[j - 1]
        sorted[j] = rate
    }
    return n < 1 ? 0 : (sorted[int((n + 1) / 2)] + sorted[int(n / 2) + 1]) / 2
}

FNR == 1 {
    name = FILENAME
    gsub(/^(.*\/)?engine-|\.txt$/, "", name)
    if (name !~ /-unrecorded$/) names[++n_names] = name
    if (/SIMULATED/) is_simulated = 1
}

$2 == "sequences," {
    shape = $6 == 1 ? "prefill, " $1 " x " $3 " tokens" : "decode, batch " $1 " after " $3 " tokens"
    if (!is_listed[shape]++) shapes[++n_shapes] = shape
    rates[name, shape, ++n_rounds[name, shape]] = $6 == 1 ? $1 * $3 / $8 : $1 * ($6 - 1) / $9
}

END {
    if (is_simulated) print "SIMULATED: these speeds mean nothing.\n"
    print "| Work | Matmul | Tokens/s | Without the recorder | Time with it, against without |"
    print "|---|---|---|---|---|"
    for (s = 1; s <= n_shapes; s++) {
        for (n = 1; n <= n_names; n++) {
            on = median(names[n], shapes[s])
            off = median(names[n] "-unrecorded", shapes[s])
            if (!on) continue
            printf "| %s | %s | %.1f | ", shapes[s], names[n], on
            if (off) printf "%.1f | %.2f |\n", off, off / on; else print "| |"
        }
    }
    exit !n_shapes
}
