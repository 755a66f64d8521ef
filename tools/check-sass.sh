#!/bin/sh
# Usage: check-sass.sh FATBIN...
# Checks what the machine code of the matmuls shows, for each architecture: that the instructions
# which their speed rests on are there, and that the blocks which an SM should hold fit into its
# registers; and how many instructions the large tile's inner loop has for each HMMA.
# It needs cuobjdump and nvdisasm.
set -eu

for fatbin; do cuobjdump -res-usage -sass "$fatbin"; done | awk '
function require(holds, what) {
    if (holds) return
    printf "%s, for %s: %s\n", kernel, arch, what
    failed = 1
}
function hex(text,    i, n) {
    for (i = 1; i <= length(text); i++) n = 16 * n + index("0123456789abcdef", substr(text, i, 1)) - 1
    return n
}
# The inner loop is the shortest stretch that a branch goes back over, of those with an HMMA.
function note_loop(from, to,    at, n) {
    for (at = from; at <= to; at += 16) n += is_hmma[at]
    if (!n || (loop_size && (to - from) / 16 + 1 >= loop_size)) return
    loop_size = (to - from) / 16 + 1
    loop_hmmas = n
}
function judge() {
    if (kernel ~ /^(mma|gem[mv])_/) {
        n_judged++
        require(registers[kernel], "its registers are not listed")
        require(code !~ / (LDL|STL)[ .]/, "it uses local memory")
    }
    if (kernel ~ /^mma_/) {
        n_mma++
        require(code ~ (kernel ~ /bf16/ ? " HMMA.16816.F32.BF16 " : " HMMA.16816.F32 "), "no HMMA of its dtype")
        require(code ~ / LDSM.16.M88.4 / && code ~ / LDSM.16.MT88.4 /, "no ldmatrix")
        require(code ~ / LDGSTS[.A-Z0-9]*\.128/, "no asynchronous copy of 16 bytes")
        require(kernel !~ /small/ || registers[kernel] <= 128, "four blocks no longer fit an SM")
    }
    if (kernel ~ /^mma_large/) {
        require(loop_hmmas && loop_size <= 3 * loop_hmmas, "its inner loop has over 3 instructions for each HMMA")
        printf "%s, for %s: %d instructions for %d HMMA in the inner loop\n", kernel, arch, loop_size, loop_hmmas
    }
    if (kernel ~ /^gem[mv]_/) {
        require(code ~ / LDG(STS)?[.A-Z0-9]*\.128/, "no load of 16 bytes")
        require(code ~ / FFMA / && code !~ / HMMA/, "it does not run on CUDA cores")
    }
    kernel = code = ""
    loop_size = loop_hmmas = 0
}
$1 == "arch" { judge(); arch = $3 }
$1 == "Function" && $2 == ":" { judge(); kernel = $3 }
$1 == "Function" && $2 != ":" { listed = $2; sub(/:$/, "", listed) }
$1 ~ /^REG:/ { registers[listed] = substr($1, 5) + 0 }
$1 ~ /^\/\*[0-9a-f]+\*\/$/ {
    opcode = $2 ~ /^@/ ? $3 : $2
    if (!index(code, " " opcode " ")) code = code " " opcode " "
    if (kernel !~ /^mma_large/) next
    address = hex(substr($1, 3, length($1) - 4))
    is_hmma[address] = opcode ~ /^HMMA/
    if (opcode ~ /^BRA/ && match($0, /0x[0-9a-f]+ *;/)) {
        target = substr($0, RSTART + 2, RLENGTH - 2)
        sub(/ *;/, "", target)
        note_loop(hex(target), address)
    }
}
END {
    judge()
    if (!n_mma || n_mma == n_judged) print "the SASS of some matmuls was not found"
    if (failed || !n_mma || n_mma == n_judged) exit 1
    printf "The SASS of %d matmul kernels is as it should be.\n", n_judged
}'
