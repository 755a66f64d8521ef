#compdef detcheck
# Options come from the program's own help, so they cannot fall behind it.
local -a choices
if ((CURRENT == 2)) && [[ $PREFIX == -* ]]; then
    compadd -- --help --version
elif ((CURRENT == 2)); then
    choices=(${(f)"$($words[1] --help | sed -n 's/^  \([a-z]*\)  */\1:/p')"})
    _describe command choices
elif [[ $PREFIX == -* ]]; then
    compadd -- --help ${(uf)"$($words[1] $words[2] --help 2>/dev/null | grep -o -- '--[a-z-]*')"}
else
    _files
fi
