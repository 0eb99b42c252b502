from llmflow.cli import main

main()
