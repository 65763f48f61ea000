from arcweld._cli import main

main()
