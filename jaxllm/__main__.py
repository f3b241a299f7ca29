from jaxllm.cli import main

main()
