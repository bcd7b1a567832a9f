from hocket.launch.cli import main

main()
