from msprof_cli.cli.main import main

main(prog_name="msprof-cli")
