from benchmarks.width.matrix import main

main()
