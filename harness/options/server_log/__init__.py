"""`--server-log`: engine options from the start-up log of vLLM or SGLang."""

NOT_USED = "  Not used: "  # begins that line of the list
