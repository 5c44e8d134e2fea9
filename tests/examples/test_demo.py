import torch

from examples import demo


def test_the_model_learns_and_generates():
    model = demo.Llama().npu()
    losses = demo.train(model, 20)
    assert losses[-1] < 0.6 * losses[0]
    text = demo.generate(model, "The ferry", 5).encode()
    with torch.autocast("npu", torch.float16):
        likeliest = model(torch.tensor([list(text[:-1])], device="npu"))[0, -5:].argmax(-1)
    assert text == b"The ferry" + bytes(likeliest.tolist())


def test_a_token_does_not_see_later_ones():
    model, tokens = demo.Llama().npu(), torch.randint(256, (1, 12), device="npu")
    torch.testing.assert_close(model(tokens)[:, :7], model(tokens[:, :7]), rtol=1e-4, atol=1e-4)
