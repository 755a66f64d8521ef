#!/bin/sh
# Usage: deb.sh BUILD VERSION
# Packs the tree that `make deb` has installed under BUILD/deb/debian/detcheck.
set -eu

cd "$1/deb"
version=$2
root=debian/detcheck
architecture=$(dpkg --print-architecture)

strip "$root/usr/bin/detcheck"
gzip -9n "$root/usr/share/man/man1/detcheck.1"
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"

printf 'Source: detcheck\n\nPackage: detcheck\nArchitecture: any\n' >debian/control
depends=$(dpkg-shlibdeps -O "$root/usr/bin/detcheck" | sed -n 's/^shlibs:Depends=//p')

mkdir "$root/DEBIAN"
cat >"$root/DEBIAN/control" <<END
Package: detcheck
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-detcheck maintainers} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$root/usr" | cut -f1)
Depends: $depends
Recommends: ca-certificates, python3-jinja2
Suggests: libopenblas0, openmpi-bin
Section: science
Priority: optional
Description: finds why an LLM gave a different answer to the same prompt
 detcheck replays prompts through its own inference engine or through a server,
 under varied batch sizes, ranks and restarts. It names the first tensor that
 diverges, says whether that is rounding or a bug, and confirms a fix.
END
dpkg-deb --root-owner-group --build "$root" "../detcheck_${version}_$architecture.deb"
