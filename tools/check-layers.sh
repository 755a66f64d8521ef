#!/bin/sh
# Usage: check-layers.sh
# Holds the C files below the current folder to the order of the layers: a file includes only from
# its own layer and from earlier ones. A file belongs to the deepest listed folder that holds it.
set -eu

layers='base kernels graph audit
    engine/load engine/model engine/exec engine/serve engine/debug engine
    harness/scenario harness/result harness/recording harness/target harness/compare
    harness/mismatch harness/runner harness/diagnose harness/check harness/report harness/cli'

for top in $(for layer in $layers; do echo "${layer%%/*}"; done | sort -u); do
    [ ! -d "$top" ] || find "$top" -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'
done | sort | LAYERS=$layers awk '
    function layer_of(path) {
        while (sub("/[^/]*$", "", path))
            if (path in place) return path
        return ""
    }
    function complain(where, what) {
        print where ": " what >"/dev/stderr"
        failed = 1
    }
    BEGIN {
        for (i = split(ENVIRON["LAYERS"], names); i > 0; i--) place[names[i]] = i
    }
    {
        file = $0
        own = layer_of(file)
        if (own == "") complain(file, "its folder is in no layer")
        for (number = 1; own != "" && (getline line <file) > 0; number++) {
            if (split(line, parts, "\"") < 3 || parts[1] !~ /^[ \t]*#[ \t]*include[ \t]*$/) continue
            if (parts[2] !~ /\//) continue # a file that the build generates
            other = parts[2] ~ /\.\./ ? "" : layer_of(parts[2])
            if (other == "")
                complain(file ":" number, parts[2] " is in no layer")
            else if (place[other] > place[own])
                complain(file ":" number, own "/ may not include from " other "/, which comes later")
        }
        close(file)
    }
    END { exit failed }'
