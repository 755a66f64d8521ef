#!/bin/sh
# Usage: pack.sh BUILD
# Packs the programs with their libraries. Those of glibc and of NVIDIA must be on the machine.
set -eu

build=$1
bundle=$build/bundle/detcheck-bundle
rm -rf "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib"
for program in detcheck run-tests bench-engine bench-kernels bench-checkpoint; do
    strip -o "$bundle/bin/$program" "$build/$program"
done
ldd "$bundle"/bin/* | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -vE '/(libc|libm|libdl|librt|libpthread|libresolv)\.so' | xargs cp -L -t "$bundle/lib"
cp -R scenarios golden "$bundle"
(cd tools/bundle && tar -cf - detcheck libraries.sh run-gpu-suite.sh ./*.awk ./*.yaml ./*.py) | tar -C "$bundle" -xf -

tar -C "$build/bundle" -czf "$build/detcheck-bundle.tar.gz" detcheck-bundle
glibc=$(objdump -T "$bundle"/bin/* "$bundle"/lib/* | grep -o 'GLIBC_2[0-9.]*' | sort -uV | tail -1)
echo "$build/detcheck-bundle.tar.gz: $(du -m "$build/detcheck-bundle.tar.gz" | cut -f1) MB, needs glibc ${glibc#GLIBC_}"
