from support import npudbg, sql, write_program


def test_distilgpt2_generates_the_tokens_that_it_does_on_the_cpu(tmp_path):
    source = """
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        prompt = AutoTokenizer.from_pretrained("distilbert/distilgpt2")("The debugger found", return_tensors="pt")
        for device in ("cpu", "npu"):
            print(model.to(device).generate(**prompt.to(device), max_new_tokens=24, do_sample=False).tolist())
    """
    prelude = "import torch_npu\nfrom transformers import AutoModelForCausalLM, AutoTokenizer\n"
    done = npudbg("run", "-o", "gpt.db", write_program(tmp_path, source, prelude=prelude))
    on_cpu, on_npu = done.stdout.splitlines()
    assert on_cpu == on_npu
    assert sql("gpt.db", "SELECT * FROM findings") == []
    assert sql("gpt.db", "SELECT count(*) FROM tasks WHERE node LIKE '%transformer.h.5.mlp.c_fc'") == [(24,)]
