# Options come from the program's own help, so they cannot fall behind it.
function __detcheck_options
    detcheck (commandline -opc)[2] --help 2>/dev/null | string match -ra -- '--[a-z-]+'
    echo --help
end

complete -c detcheck -n __fish_use_subcommand -f -a "(detcheck --help | string replace -rf '^  ([a-z]+) +' '\$1\t')"
complete -c detcheck -n __fish_use_subcommand -l help -l version
complete -c detcheck -n 'not __fish_use_subcommand; and string match -q -- "-*" (commandline -ct)' -f -a '(__detcheck_options)'
